"""A program that takes HTTP requests on a sandbox's loopback, and has whoever holds its pipes answer them.

It prints its port, and then a line for each `RelayedCall`. Its input has a line for each `ReplyPiece`, and it ends
when that does. It connects to nothing. It runs beside the sandbox, so it uses only Python's standard library.
"""

from __future__ import annotations

import base64
import contextlib
import itertools
import json
import os
import queue
import select
import socket
import socketserver
import sys
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any

# Further connections wait to be accepted, so that one sandbox can't flood the servers.
_MAX_CONNECTIONS = 64
_HANG_UP_SECONDS = 0.05
_MAX_LINE_BYTES = 1024
# With bubblewrap, stacks count towards the limit on memory.
_STACK_BYTES = 2**19


class TooLarge(Exception):
    """The request's body is over the limit."""


class Listener(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, max_body_bytes: int) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.max_body_bytes = max_body_bytes
        self.numbers = itertools.count()
        # The pieces that have come for each open call.
        self.replies: dict[int, queue.SimpleQueue[dict[str, Any]]] = {}
        self._connections = threading.Semaphore(_MAX_CONNECTIONS)
        self._printing = threading.Lock()

    def tell(self, number: int, event: str, **fields: str) -> None:
        with self._printing:
            print(json.dumps({"number": number, "event": event, **fields}), flush=True)

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.acquire()
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        super().close_request(request)
        self._connections.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A broken request only loses its connection. Anything else must not pass for the model's silence."""
        error = sys.exc_info()[1]
        if not isinstance(error, (OSError, ValueError)):
            with self._printing:
                print(repr(error), flush=True)
                os._exit(1)


class Handler(BaseHTTPRequestHandler):
    """A connection carries one call."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Listener

    def relay(self) -> None:
        self.close_connection = True
        listener = self.server
        number = next(listener.numbers)
        try:
            body = base64.b64encode(self._read_body()).decode()
        except TooLarge:
            listener.tell(number, "too_large")
            self.send_error(413)
            return
        pieces = listener.replies[number] = queue.SimpleQueue()
        listener.tell(number, "request", method=self.command, target=self.path, body=body)
        try:
            self._send_reply(pieces)
        except OSError:
            listener.tell(number, "hung_up")
        finally:
            del listener.replies[number]

    do_GET = do_HEAD = do_POST = relay

    def log_message(self, format: str, *args: Any) -> None:
        """A log would land among the lines."""

    def _read_body(self) -> bytes:
        if self.headers.get("transfer-encoding", "").lower() != "chunked":
            return self._read(int(self.headers.get("content-length", 0)), 0)
        body = bytearray()
        while size := int(self.rfile.readline(_MAX_LINE_BYTES).partition(b";")[0], 16):
            body += self._read(size, len(body))
            self.rfile.readline(_MAX_LINE_BYTES)
        while self.rfile.readline(_MAX_LINE_BYTES).strip():
            pass  # These are trailers.
        return bytes(body)

    def _read(self, size: int, so_far: int) -> bytes:
        if so_far + size > self.server.max_body_bytes:
            raise TooLarge
        if size < 0 or len(data := self.rfile.read(size)) < size:
            raise ConnectionError("the body is not as long as it was said to be")
        return data

    def _send_reply(self, pieces: queue.SimpleQueue[dict[str, Any]]) -> None:
        piece = self._next_piece(pieces)
        self.send_response(piece["status"])
        for name, value in {**piece["headers"], "transfer-encoding": "chunked", "connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()
        while self.command != "HEAD":
            if data := base64.b64decode(piece["body"]):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            if piece["last"]:
                self.wfile.write(b"0\r\n\r\n")
                return
            piece = self._next_piece(pieces)

    def _next_piece(self, pieces: queue.SimpleQueue[dict[str, Any]]) -> dict[str, Any]:
        while True:
            with contextlib.suppress(queue.Empty):
                return pieces.get(timeout=_HANG_UP_SECONDS)
            is_readable = select.select([self.connection], [], [], 0)[0]
            if is_readable and not self.connection.recv(_MAX_LINE_BYTES, socket.MSG_DONTWAIT):
                raise ConnectionError("the client has hung up")


def main() -> None:
    threading.stack_size(_STACK_BYTES)
    listener = Listener(int(sys.argv[1]))
    print(listener.server_address[1], flush=True)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    for line in sys.stdin.buffer:
        piece = json.loads(line)
        if pieces := listener.replies.get(piece["number"]):
            pieces.put(piece)
    # Threads may be in the middle of a line that nobody reads any more.
    os._exit(0)


if __name__ == "__main__":
    main()
