"""A WebSocket beside a POST route, for a caller that makes thousands of small calls, one after the other.

A binary message stands for a call: its query, a line feed, and its body. The answer is the reply's body as a binary
message, or an error as text, with its `status`.
"""

import contextlib
import inspect
import time
from collections.abc import Awaitable, Callable, Mapping
from urllib.parse import parse_qsl

from fastapi import WebSocket, WebSocketDisconnect
from fastapi.routing import APIWebSocketRoute

from ng_core.jsontext import dumps
from ng_core.protocol.errors import MeshError

# It takes the headers that opened the socket, the query and the body. It runs on the event loop, so it never queues.
Answer = Callable[[Mapping[str, str], dict[str, str], bytes], bytes | Awaitable[bytes]]


class Channel(APIWebSocketRoute):
    def __init__(self, path: str, answer: Answer) -> None:
        self._answer = answer
        super().__init__(path, self._serve)

    async def _serve(self, socket: WebSocket) -> None:
        state = socket.app.state
        headers = dict(socket.headers)
        with contextlib.suppress(WebSocketDisconnect):
            await socket.accept()
            state.queue.note_work()
            while (message := await socket.receive())["type"] == "websocket.receive":
                started = time.perf_counter()
                query, _, body = (message.get("bytes") or b"").partition(b"\n")
                try:
                    reply = self._answer(headers, dict(parse_qsl(query.decode("latin-1"))), body)
                    if inspect.isawaitable(reply):
                        reply = await reply
                except Exception as error:
                    status, told = state.error_replies.report(MeshError.of(error), self.path)
                    await socket.send_text(dumps({"status": status, **told}).decode())
                else:
                    status = 200
                    await socket.send_bytes(reply)
                state.metrics.record(self.path, status, time.perf_counter() - started)
