"""`/docs` and the schema, by FastAPI. The page's scripts and styles are the files in `fastapi-offline`."""

import re
import warnings
from collections.abc import Iterable
from inspect import Parameter, Signature
from typing import Any

from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ng_core.protocol.wire import ErrorReply
from ng_core.server.base import Route

_POLICY = b"default-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"


def docs_app(title: str, routes: Iterable[Route]) -> ASGIApp:
    # FastAPI hides this one itself, except for models that are built at their first use.
    warnings.filterwarnings("ignore", "The 'alias' attribute with value 'body'")
    app = FastAPIOffline(title=title, redoc_url=None, static_url="/docs/static")
    for route in routes:
        app.add_api_route(
            route.path,
            _signature_of(route),
            methods=[route.method],
            name=route.path,
            summary=route.summary or route.path,
            response_model=route.reply,
            responses={"4XX": {"model": ErrorReply}, "5XX": {"model": ErrorReply}},
        )
    return _under_policy(app)


def _under_policy(app: ASGIApp) -> ASGIApp:
    """The page is our own origin, which may call every route, so the browser must load nothing else into it."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"content-security-policy", _POLICY)]
            await send(message)

        await app(scope, receive, send_with_policy)

    return serve


def _signature_of(route: Route) -> Any:
    def stub() -> None: ...

    types = dict.fromkeys(re.findall(r"{(\w+)}", route.path), str) | ({"body": route.body} if route.body else {})
    parameters = [Parameter(name, Parameter.KEYWORD_ONLY, annotation=type) for name, type in types.items()]
    stub.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return stub
