"""A Responses endpoint that answers first with a call to get_weather, then with a message."""

import asyncio
import sys
import time
from typing import Any

import orjson
import uvloop
from aiohttp import web

USAGE = {
    "input_tokens": 3,
    "input_tokens_details": {"cached_tokens": 0},
    "output_tokens": 2,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": 5,
}


def next_item(items: list[dict[str, Any]], serial: int) -> dict[str, Any]:
    if any(item.get("type") == "function_call_output" for item in items):
        text = {"type": "output_text", "text": "It is cold in Oslo.", "annotations": []}
        return {"type": "message", "id": f"msg_{serial}", "role": "assistant", "content": [text]}
    call = {"call_id": f"call_{serial}", "name": "get_weather", "arguments": '{"city":"Oslo"}'}
    return {"type": "function_call", "id": f"fc_{serial}", **call}


class MockUpstream:
    def __init__(self, delay: float) -> None:
        self.delay = delay
        self.calls = self.at_once = self.most_at_once = 0

    async def respond(self, request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        if self.delay:
            self.at_once += 1
            self.most_at_once = max(self.most_at_once, self.at_once)
            await asyncio.sleep(self.delay)
            self.at_once -= 1
        self.calls += 1
        response = {
            "id": f"resp_{self.calls}",
            "object": "response",
            "created_at": 0,
            "model": body["model"],
            "status": "completed",
            "output": [next_item(body["input"], self.calls) | {"status": "completed"}],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": USAGE,
        }
        return web.Response(body=orjson.dumps(response), content_type="application/json")

    async def count(self, request: web.Request) -> web.Response:
        return web.json_response(
            {"calls": self.calls, "most_at_once": self.most_at_once, "cpu_seconds": time.process_time()}
        )


def serve(port: int, delay: float) -> None:
    upstream, app = MockUpstream(delay), web.Application()
    app.add_routes([web.post("/v1/responses", upstream.respond), web.get("/calls", upstream.count)])
    web.run_app(app, host="127.0.0.1", port=port, backlog=8192, access_log=None, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    serve(int(sys.argv[1]), float(sys.argv[2]))
