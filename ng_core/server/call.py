"""A request as our handlers get it, and the kinds of reply that FastAPI lacks."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from ng_core.jsontext import Json, dumps, loads_within
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request

SendEvent = Callable[[bytes], Awaitable[None]]
_SCOPE_KEY = "rollmesh.call"


class Call(Request):
    """A request that keeps its body as it came, so that a handler can pass on what FastAPI has validated.

    Stored digests depend on a row's key order, which a model would not keep.
    """

    def __init__(self, scope: Scope, receive: Receive, max_body_bytes: int, max_nesting: int) -> None:
        super().__init__(scope, receive)
        self._max_body_bytes = max_body_bytes
        self._max_nesting = max_nesting
        # Names are in lower case. `headers` would search a list at each lookup.
        self.header_values: dict[str, str] = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        # A body is JSON whatever its type is said to be: `curl -d` calls it a form.
        scope["headers"] = [header for header in scope["headers"] if header[0] != b"content-type"]
        scope[_SCOPE_KEY] = self
        self.data = b""
        self._fields: Json | None = None
        # The route's path, with its `{names}`. The path itself may hold a signature, and is never logged.
        self.route_name = "other"
        # They go with any reply, an error too.
        self.reply_headers: list[tuple[bytes, bytes]] = []
        # The reply's, once it has begun.
        self.status: int | None = None
        self.events_sent = 0

    @staticmethod
    def of(scope: Scope) -> "Call":
        call: Call = scope[_SCOPE_KEY]
        return call

    def leave_scope(self) -> None:
        """Break the cycle through the scope, which would keep the body until the next garbage collection."""
        self.scope.clear()

    async def read(self) -> None:
        """Fill `data`, and refuse a body past the limit before it has arrived."""
        chunks: list[bytes] = []
        size = 0
        while max(size, int(self.header_values.get("content-length", 0))) <= self._max_body_bytes:
            message = await self.receive()
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            if not message.get("more_body") and size <= self._max_body_bytes:
                self.data = b"".join(chunks)
                return
        raise MeshError(ErrorType.TOO_LARGE, f"the body is over {self._max_body_bytes} bytes (max_body_bytes)")

    @property
    def fields(self) -> Json:
        """The body, parsed once. An empty one has no fields."""
        if self._fields is None:
            try:
                parsed = loads_within(self.data, self._max_nesting) if self.data else {}
            except ValueError as error:
                raise bad_request(f"the body is not valid JSON: {error}") from None
            if not isinstance(parsed, dict):
                raise bad_request("the body must be a JSON object")
            self._fields = parsed
        return self._fields

    async def body(self) -> bytes:
        return self.data or b"{}"

    async def json(self) -> Json:
        return self.fields


class JsonReply(JSONResponse):
    """It keeps big integers, lone surrogates and the order of keys. Bytes are taken for JSON that is ready."""

    def render(self, content: Any) -> bytes:
        return content if isinstance(content, bytes) else dumps(content)


class BinaryReply(Response):
    media_type = "application/octet-stream"


class EventStream(Response):
    """Server-sent events, which `produce` sends as it has them. Until the first, an error still gets its own status."""

    media_type = "text/event-stream"

    def __init__(self, produce: Callable[[SendEvent], Awaitable[None]]) -> None:
        self._produce = produce
        self.status_code = 200
        self.background = None
        self.init_headers({"cache-control": "no-cache"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call.of(scope)

        async def send_event(event: bytes) -> None:
            if call.status is None:
                await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            call.events_sent += 1
            await send({"type": "http.response.body", "body": event, "more_body": True})

        await self._produce(send_event)
        await send({"type": "http.response.body"})
