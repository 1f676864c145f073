"""`/docs` and the schema, by FastAPI."""

import re
import warnings
from collections.abc import Iterable
from inspect import Parameter, Signature
from typing import Any

from fastapi import FastAPI

from ng_core.protocol.wire import ErrorReply
from ng_core.server.base import Route


def docs_app(title: str, routes: Iterable[Route]) -> FastAPI:
    # FastAPI hides this one itself, except for models that are built at their first use.
    warnings.filterwarnings("ignore", "The 'alias' attribute with value 'body'")
    app = FastAPI(title=title, redoc_url=None)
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
    return app


def _signature_of(route: Route) -> Any:
    def stub() -> None: ...

    types = dict.fromkeys(re.findall(r"{(\w+)}", route.path), str) | ({"body": route.body} if route.body else {})
    parameters = [Parameter(name, Parameter.KEYWORD_ONLY, annotation=type) for name, type in types.items()]
    stub.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return stub
