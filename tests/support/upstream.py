"""A stand-in for a hosted OpenAI-style endpoint, on loopback. It calls get_weather once, then answers."""

import contextlib
import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ARGUMENTS = '{"city": "Oslo"}'
HANG_UP = "hang up"


@dataclass
class Seen:
    number: int
    path: str
    headers: dict
    body: dict
    at: float
    connection: int


def error(status, message="injected fault", **headers):
    return status, {"error": {"message": message}}, {name.replace("_", "-"): value for name, value in headers.items()}


def responses_reply(body):
    items = body["input"] if isinstance(body["input"], list) else []
    if any(item.get("type") == "function_call_output" for item in items) or not body.get("tools"):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Cold."}]}
    else:
        item = {"type": "function_call", "call_id": "call_1", "name": "get_weather", "arguments": ARGUMENTS}
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    return {"id": "resp_1", "object": "response", "status": "completed", "output": [item], "usage": usage}


def chat_reply(body):
    if any(message["role"] == "tool" for message in body["messages"]) or not body.get("tools"):
        message, finish = {"role": "assistant", "content": "Cold."}, "stop"
    else:
        call = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}}
        message, finish = {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return {
        "id": "chat_1",
        "object": "chat.completion",
        "created": 0,
        "model": body.get("model"),
        "choices": [choice],
        "usage": usage,
    }


class Upstream(ThreadingHTTPServer):
    """`behave(seen)` may return (status, body, headers), or HANG_UP, in place of the usual reply."""

    request_queue_size = 1024
    block_on_close = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.seen = []
        self.behave = lambda seen: None
        # Once set, `/models` lists these, and is neither seen nor up to `behave`.
        self.models = None
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def model(self, **fields):
        return {"openai_model": {"model_name": "hosted", "openai_base_url": f"{self.origin}/v1", **fields}}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if self.path.endswith("/models") and self.server.models is not None:
            self._send(200, {"object": "list", "data": [{"id": name} for name in self.server.models]}, {})
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        with self.server.lock:
            seen = Seen(len(self.server.seen) + 1, self.path, headers, body, time.monotonic(), self.client_address[1])
            self.server.seen.append(seen)
        outcome = self.server.behave(seen)
        if outcome == HANG_UP:
            self.close_connection = True
            return
        usual = responses_reply if self.path.endswith("/responses") else chat_reply
        self._send(*(outcome or (200, usual(body), {})))

    def _send(self, status, reply, extra):
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **extra}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass
