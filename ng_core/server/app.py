"""A `Server` as a FastAPI app, with the routes that every server has."""

import warnings
from collections.abc import Callable

from fastapi import FastAPI
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from fastapi.responses import PlainTextResponse
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel

from ng_core.hooks import Hooks
from ng_core.server.base import Server
from ng_core.server.error_replies import ErrorReplies
from ng_core.server.generated_tasks import GeneratedTasks
from ng_core.server.guard import Access, Audience, Guard
from ng_core.server.inputs import Inputs
from ng_core.server.metrics import Metrics
from ng_core.server.middleware import CallMiddleware, OpenCalls
from ng_core.server.queue import CallQueue
from ng_core.server.routes import Route


class FeedbackToken(BaseModel, defer_build=True):
    token: str | None


def create_app(
    server: Server, access: Access, open_calls: OpenCalls, on_first_work: Callable[[], None] | None = None
) -> FastAPI:
    # FastAPI hides this one itself, except for models that are built at their first use.
    warnings.filterwarnings("ignore", "The '(validation_|serialization_)?alias' attribute with value")
    app = FastAPIOffline(
        title=server.context.key,
        redoc_url=None,
        static_url="/docs/static",
        redirect_slashes=False,
        # A user's code may set up OpenTelemetry, and a span would hold a rollout's signed URL.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    guard = Guard(access)
    queue = CallQueue(server.config, on_first_work)
    metrics = Metrics(
        lambda: {"requests_in_flight": queue.in_flight, "requests_queued": queue.waiting} | server.gauges()
    )
    error_replies = ErrorReplies(server.context)
    # For the routes, which are made before the app.
    app.state.queue = queue
    app.state.metrics = metrics
    app.state.error_replies = error_replies

    async def show_metrics() -> PlainTextResponse:
        """The server's counters, for Prometheus."""
        return PlainTextResponse(metrics.render())

    async def show_feedback_token() -> FeedbackToken:
        """The token for editors, which only samples and reports."""
        return FeedbackToken(token=guard.feedback_token)

    routes = [
        *server.routes(),
        Route("GET", "/health", server.health, limited=False, audience=Audience.ANYONE),
        Route("GET", "/inputs", Inputs(server).report, limited=False),
        Route("GET", "/metrics", show_metrics, limited=False, response_class=PlainTextResponse),
    ]
    if Hooks.of(server.implementation()).generates_tasks:
        routes.append(GeneratedTasks(server).route())
    if any(isinstance(route, Route) and route.audience is Audience.EDITORS for route in routes):
        routes.append(Route("GET", "/feedback_token", show_feedback_token, limited=False))
    # They are tried in order, so they come before those of `/docs`.
    app.router.routes[:0] = routes
    # FastAPI's own stack has four more layers, for errors and limits that ours deals with.
    inner = AsyncExitStackMiddleware(app.router)
    app.middleware_stack = CallMiddleware(inner, server, routes, guard, metrics, error_replies, open_calls)
    return app
