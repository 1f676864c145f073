"""What goes around every call: the guard, the form of errors, the counters, and the end of work that nobody awaits."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from ng_core.jsontext import dumps
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, abandoned_call, bad_request, describe_problems
from ng_core.server.base import Server
from ng_core.server.call import Call, JsonReply
from ng_core.server.channel import Channel
from ng_core.server.error_replies import ErrorReplies
from ng_core.server.guard import Audience, Guard
from ng_core.server.metrics import Metrics
from ng_core.server.routes import Route

# The key in a connection's state that says that the server's own user made the connection.
FROM_OWNER = "rollmesh.from_owner"
_HUNG_UP = 499
# It makes a browser ask its user.
_ASK_FOR_TOKEN = b'Basic realm="Any name, and the mesh token as the password"'
# The page at /docs is our own origin, which may call every route, so the browser must load nothing else into it.
_DOCS_POLICY = b"default-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"


class OpenCalls:
    """The call in progress on each connection. FastAPI would go on with one whose caller has hung up."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.by_client: dict[Any, tuple[asyncio.Task[Any], Call]] = {}

    def hang_up(self, client: Any, *, broken: bool) -> None:
        if client not in self.by_client:
            return
        task, call = self.by_client.pop(client)
        task.cancel()
        # A caller that leaves closes its connection. It resets it only if part of a reply is unread.
        is_lost = broken and call.status is None
        error = MeshError(ErrorType.CONNECTION_LOST, "a call's connection broke")
        with contextlib.suppress(MeshError):
            self._server.note_failure(call, error if is_lost else abandoned_call())

    def cancel_all(self) -> None:
        for task, _ in self.by_client.values():
            task.cancel()


class CallMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        server: Server,
        routes: Sequence[BaseRoute],
        guard: Guard,
        metrics: Metrics,
        error_replies: ErrorReplies,
        open_calls: OpenCalls,
    ) -> None:
        self._app = app
        self._server = server
        self._routes = [route for route in routes if isinstance(route, Route)]
        self._channel_paths = {route.path for route in routes if isinstance(route, Channel)}
        self._guard = guard
        self._metrics = metrics
        self._open_calls = open_calls.by_client
        self._error_replies = error_replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await self._serve_socket(scope, receive, send)
        else:
            await self._serve_call(scope, receive, send)

    async def _serve_socket(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._guard.check(dict(Headers(scope=scope)), Audience.MESH, from_owner=FROM_OWNER in scope["state"])
        except MeshError:
            await WebSocketClose()(scope, receive, send)
            return
        is_channel = scope["path"] in self._channel_paths
        await (self._app if is_channel else WebSocketClose())(scope, receive, send)

    async def _serve_call(self, given: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        # uvicorn keeps its own scope, and so still leaves out the body of the reply to a HEAD.
        scope = {**given, "method": "GET" if given["method"] == "HEAD" else given["method"]}
        context = self._server.context
        call = Call(scope, receive, context.max_body_bytes, context.max_nesting)
        if scope["path"] == "/docs":
            call.reply_headers.append((b"content-security-policy", _DOCS_POLICY))

        async def send_for_call(message: Message) -> None:
            if message["type"] == "http.response.start":
                call.status = message["status"]
                message["headers"] = [*message["headers"], *call.reply_headers]
            await send(message)

        client = given["client"]
        self._open_calls[client] = asyncio.current_task(), call  # type: ignore[assignment]
        try:
            self._admit(call)
            await self._app(scope, receive, send_for_call)
        except asyncio.CancelledError:
            if client in self._open_calls:
                await self._fail(call, MeshError(ErrorType.STOPPING, "the server is stopping"), send_for_call)
            else:
                call.status = _HUNG_UP
        except Exception as error:
            await self._fail(call, self._as_ours(error, call), send_for_call)
        finally:
            # The connection's next request may have begun while the end of this reply waited to be sent.
            if self._open_calls.get(client, (None, None))[1] is call:
                del self._open_calls[client]
            self._metrics.record(call.route_name, call.status or _HUNG_UP, time.perf_counter() - started)
            call.leave_scope()

    def _admit(self, call: Call) -> None:
        """Everything is closed, `/docs` and unknown paths too, unless its route has a wider audience."""
        from_owner = FROM_OWNER in call.scope["state"]
        try:
            self._guard.check(call.header_values, Audience.MESH, from_owner=from_owner)
        except MeshError:
            matching = (route for route in self._routes if route.matches(call.scope)[0] is Match.FULL)
            if (route := next(matching, None)) is None:
                raise
            call.route_name = route.path
            self._guard.check(call.header_values, route.audience, from_owner=from_owner)

    def _as_ours(self, error: Exception, call: Call) -> MeshError:
        """Give what FastAPI itself refuses the form of our errors."""
        if isinstance(error, RequestValidationError):
            # A problem's place begins with "body", "query" or "path".
            problems = [{**problem, "loc": problem["loc"][1:]} for problem in error.errors()]
            return bad_request(describe_problems(problems))
        if not isinstance(error, HTTPException):
            return MeshError.of(error)
        if isinstance(error.__cause__, MeshError):
            return error.__cause__
        return self._server.unknown_route(call.method, call.scope["path"])

    async def _fail(self, call: Call, error: MeshError, send: Send) -> None:
        with contextlib.suppress(MeshError):
            self._server.note_failure(call, error)
        status, body = self._error_replies.report(error, call.route_name)
        body = self._server.error_body(call, status, body)
        if error.retry_after:
            call.reply_headers.append((b"retry-after", b"%d" % math.ceil(error.retry_after)))
        if status == 401:
            call.reply_headers.append((b"www-authenticate", _ASK_FOR_TOKEN))
        if call.status is None:
            await JsonReply(body, status)(call.scope, call.receive, send)
        else:
            call.status = status
            await send({"type": "http.response.body", "body": b"event: error\ndata: %s\n\n" % dumps(body)})
