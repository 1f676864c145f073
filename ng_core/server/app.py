"""A `Server` as an ASGI app.

A server's own routes are found by one dict lookup, because FastAPI's router, middleware and dependency injection would
cost more than most handlers do. FastAPI serves `/docs` and the schema, and is loaded only then: importing it would be a
third of a server's start.
"""

import asyncio
import contextlib
import logging
import math
import resource
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl

from starlette.types import ASGIApp, Receive, Scope, Send

from ng_core.jsontext import Json, dumps
from ng_core.logs import ThrottledLog
from ng_core.protocol.errors import MeshError, abandoned_call
from ng_core.server.base import Call, Route, Server
from ng_core.server.guard import Access, Guard
from ng_core.server.inputs import Inputs
from ng_core.server.metrics import Metrics

logger = logging.getLogger(__name__)
_MAX_MESSAGE = 2000
_SPARE_FILES = 64
# Another server's status describes our caller's request only if it blames the request.
_PASSED_ON = (400, 410, 413, 422)
# It makes a browser ask its user.
_ASK_FOR_TOKEN = b'Basic realm="Any name, and the mesh token as the password"'


class ServerApp:
    def __init__(self, server: Server, access: Access, on_first_work: Callable[[], None] | None = None) -> None:
        self.server = server
        self._on_first_work = on_first_work
        self._guard = Guard(access)
        self.metrics = Metrics()
        # The request in progress on each connection, so that a caller who hangs up cancels it.
        self.work: dict[Any, tuple[asyncio.Task[Any], Call]] = {}
        self._log = ThrottledLog(logger)
        self._slots = asyncio.Semaphore(server.config.max_concurrent) if server.config.max_concurrent else None
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        routes = [
            *server.routes(),
            Route("GET", "/health", server.health, summary="Ready or not", limited=False),
            Route("GET", "/inputs", Inputs(server).report, summary="Which of its files have changed", limited=False),
            Route("GET", "/metrics", self._render_metrics, summary="Prometheus metrics", limited=False),
        ]
        if any(route.for_editors for route in routes):
            summary = "The token for editors, which only samples and reports"
            routes.append(Route("GET", "/feedback_token", self._show_feedback_token, summary=summary, limited=False))
        self._routes = routes
        self._table = {(route.method, route.path): route for route in routes}
        # uvicorn leaves out the body.
        self._table |= {("HEAD", route.path): route for route in routes if route.method == "GET"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send, from_owner: bool = False) -> None:
        started, method, path = time.perf_counter(), scope["method"], scope["path"]
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        query = dict(parse_qsl(scope["query_string"].decode("latin-1"))) if scope["query_string"] else {}
        client = scope["client"] or ("", 0)
        template, values = self.server.template_of(path)
        call = Call(b"", headers, query, client[0], self.server.context.max_nesting, send, values)
        route, status = None if "{" in path else self._table.get((method, template or path)), 200
        # Never the path itself, which may hold a signature.
        name = route.path if route else "other"
        self.work[client] = asyncio.current_task(), call  # type: ignore[assignment]
        try:
            self._guard.check(headers, route, from_owner=from_owner)
            if route is None:
                if method == "GET" and (path in ("/docs", "/openapi.json") or path.startswith("/docs/")):
                    await self._docs(scope, receive, send)
                    return
                raise self.server.unknown_route(method, path)
            call.body = await self._read_body(headers, receive)
            result = await self._run(route, call)
            body, content_type = _encode(result)
        except asyncio.CancelledError:
            if client not in self.work:  # The caller hung up.
                self.metrics.record(name, 499, time.perf_counter() - started)
                return
            error = MeshError("stopping", "the server is stopping", retryable=True)
            status, body, content_type = self._encode_error(error, call, name)
        except Exception as error:
            status, body, content_type = self._encode_error(error, call, name)
        finally:
            self.work.pop(client, None)
        if call.streaming:
            body = b"" if status == 200 else b"event: error\ndata: %s\n\n" % body
        else:
            call.reply_headers += [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
            await send({"type": "http.response.start", "status": status, "headers": call.reply_headers})
        await send({"type": "http.response.body", "body": body})
        self.metrics.record(name, status, time.perf_counter() - started)

    def hang_up(self, client: Any, *, broken: bool) -> None:
        if client not in self.work:
            return
        task, call = self.work.pop(client)
        task.cancel()
        # A caller that leaves closes its connection. It resets it only if part of a reply is unread.
        error = MeshError("connection_lost", "a call's connection broke", retryable=True)
        with contextlib.suppress(MeshError):
            self.server.unanswered(call, error if broken and not call.streaming else abandoned_call())

    async def _read_body(self, headers: dict[str, str], receive: Receive) -> bytes:
        limit = self.server.context.max_body_bytes
        chunks, size = [], 0
        while max(size, int(headers.get("content-length", 0))) <= limit:
            message = await receive()
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            if not message.get("more_body") and size <= limit:
                return b"".join(chunks)
        raise MeshError("too_large", f"the body is over {limit} bytes (max_body_bytes)", status=413)

    async def _run(self, route: Route, call: Call) -> Any:
        if not route.limited:
            return await route.handler(call)
        # A running call holds its caller's connection, and mostly one to another server.
        if 2 * self.metrics.in_flight + self.metrics.queued + _SPARE_FILES > self._file_limit:
            reason = f"the limit of {self._file_limit} open files allows no more calls at once; raise `ulimit -n`"
            self._log.warning("open files", reason)
            call.reply_headers.append((b"connection", b"close"))
            raise self._overloaded(call, reason)
        if self._slots:
            if self._slots.locked() and self.metrics.queued >= self.server.config.max_queued:
                raise self._overloaded(call, "the queue is full")
            self.metrics.queued += 1
            try:
                await self._slots.acquire()
            finally:
                self.metrics.queued -= 1
        if self._on_first_work:
            self._on_first_work()
            self._on_first_work = None
        self.metrics.in_flight += 1
        try:
            return await route.handler(call)
        finally:
            self.metrics.in_flight -= 1
            if self._slots:
                self._slots.release()

    def _overloaded(self, call: Call, reason: str) -> MeshError:
        error = MeshError("overloaded", reason, status=429, retryable=True, retry_after=1)
        self.server.unanswered(call, error)
        return error

    def _encode_error(self, cause: Exception, call: Call, path: str) -> tuple[int, bytes, bytes]:
        context, error = self.server.context, MeshError.of(cause)
        ours = error.server in (None, context.key)
        if ours and error.status >= 500 and error.status != 503:
            self._log.warning(f"{path} {error.type}", f"{path} failed: {error.message}", error.__cause__)
        if error.retry_after:
            call.reply_headers.append((b"retry-after", b"%d" % math.ceil(error.retry_after)))
        if ours and error.status == 401:
            call.reply_headers.append((b"www-authenticate", _ASK_FOR_TOKEN))
        detail = error.to_json() | {
            "message": context.scrub(error.message)[:_MAX_MESSAGE],
            "server": error.server or context.key,
        }
        status = error.status if ours or error.status in _PASSED_ON else 502
        return status, dumps({"error": detail, **error.partial}), b"application/json"

    async def _render_metrics(self, call: Call) -> str:
        return self.metrics.render(self.server.gauges())

    async def _show_feedback_token(self, call: Call) -> Json:
        return {"token": self._guard.feedback_token}

    @cached_property
    def _docs(self) -> ASGIApp:
        from ng_core.server.docs import docs_app

        return docs_app(self.server.context.key, self._routes)


def _encode(result: Any) -> tuple[bytes, bytes]:
    if isinstance(result, memoryview):
        return result.tobytes(), b"application/octet-stream"
    if isinstance(result, str):
        return result.encode(errors="surrogatepass"), b"text/plain; charset=utf-8"
    return result if isinstance(result, bytes) else dumps(result), b"application/json"
