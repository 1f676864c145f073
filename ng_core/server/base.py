"""A server is a set of routes over parsed JSON. It knows nothing of the web framework, so it imports fast."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from ng_core.addresses import Directory
from ng_core.config.schema import Implementation, ServerConfig
from ng_core.errors import MeshError, bad_request
from ng_core.jsontext import Json, loads_within
from ng_core.scrubbing import Scrubber

if TYPE_CHECKING:
    from ng_core.mesh import Mesh


@dataclass(frozen=True)
class Context:
    """What a server's process was given besides its own config."""

    key: str
    scrub: Scrubber
    directory: Directory
    max_nesting: int

    @property
    def max_body_bytes(self) -> int:
        return self.directory.max_body_bytes

    def connect(self) -> "Mesh":
        """A client for calls to other servers. A server that makes none never loads the HTTP library."""
        from ng_core.mesh import Mesh

        return Mesh(self.directory)


@dataclass(slots=True)
class Call:
    """One request. Header names are in lower case."""

    body: bytes
    headers: dict[str, str]
    query: dict[str, str]
    client_host: str
    max_nesting: int
    reply_headers: list[tuple[bytes, bytes]] = field(default_factory=list)

    def json(self) -> Json:
        try:
            body = loads_within(self.body, self.max_nesting) if self.body else {}
        except ValueError as error:
            raise bad_request(f"the body is not valid JSON: {error}") from None
        if not isinstance(body, dict):
            raise bad_request("the body must be a JSON object")
        return body


@dataclass(frozen=True)
class Route:
    """The handler returns JSON as a value, or as bytes that are ready, or text as a str.

    `body` and `reply` describe the route in `/docs`; the handler does its own validation, once.
    """

    method: str
    path: str
    handler: Callable[[Call], Awaitable[Any]]
    body: type[BaseModel] | None = None
    reply: type[BaseModel] | None = None
    summary: str = ""
    # Whether it counts against `max_concurrent`. Bookkeeping must get through a full server.
    limited: bool = True


class Server(Implementation):
    def __init__(self, config: ServerConfig, context: Context) -> None:
        self.config = config
        self.context = context

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Load and release what the server needs. It is ready once this has yielded."""
        yield

    def routes(self) -> list[Route]:
        raise NotImplementedError

    async def health(self, call: Call) -> Json:
        return {"status": "ok"}

    def gauges(self) -> dict[str, float]:
        """Further values for `/metrics`."""
        return {}

    def unknown_route(self, method: str, path: str) -> MeshError:
        return MeshError("not_found", f"there is no route {method} {path}; see /docs", status=404)
