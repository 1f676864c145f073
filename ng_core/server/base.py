"""A server is a set of routes over parsed JSON. It knows nothing of the web framework, so it imports fast."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from ng_core.client.addresses import Directory
from ng_core.config.schema import Implementation, ServerConfig
from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json, loads_within
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.scrubbing import Scrubber

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh


@dataclass(frozen=True)
class Context:
    """What a server's process was given besides its own config."""

    key: str
    scrub: Scrubber
    directory: Directory
    max_nesting: int
    # A folder, not yet made, whose files outlive a restart of this replica but not the launcher.
    state_dir: Path
    fingerprint: Fingerprint = field(default_factory=Fingerprint)

    @property
    def max_body_bytes(self) -> int:
        return self.directory.max_body_bytes

    def connect(self) -> "Mesh":
        """A client for calls to other servers. A server that makes none never loads the HTTP library."""
        from ng_core.client.mesh import Mesh

        return Mesh(self.directory)


@dataclass(slots=True)
class Call:
    """One request. Header names are in lower case."""

    body: bytes
    headers: dict[str, str]
    query: dict[str, str]
    client_host: str
    max_nesting: int
    send: Callable[[Any], Awaitable[None]]
    # The values of the `{names}` in the route's path.
    path: dict[str, str]
    reply_headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    streaming: bool = False

    async def send_event(self, event: bytes) -> None:
        """Reply with server-sent events. Until the first one, an error still gets its own status."""
        if not self.streaming:
            self.streaming = True
            headers = [*self.reply_headers, (b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        await self.send({"type": "http.response.body", "body": event, "more_body": True})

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
    """The handler returns JSON as a value, or as bytes that are ready; text as a str; binary data as a memoryview.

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
    # Its path holds a signature that the handler checks, so it needs no mesh token.
    signed: bool = False
    # The feedback token opens it too.
    for_editors: bool = False


class Server(Implementation):
    def __init__(self, config: ServerConfig, context: Context) -> None:
        self.config = config
        self.context = context

    @classmethod
    def create(cls, config: ServerConfig, context: Context) -> "Server":
        """An implementation may have another class serve some of its configs."""
        return cls(config, context)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Load and release what the server needs. It is ready once this has yielded."""
        yield

    def routes(self) -> list[Route]:
        raise NotImplementedError

    def template_of(self, path: str) -> tuple[str, dict[str, str]]:
        """For a path that is no route as it stands: the route's path with `{names}`, and their values."""
        return "", {}

    async def health(self, call: Call) -> Json:
        return {"status": "ok"}

    async def digests_in_use(self, stored: list[str]) -> dict[str, str]:
        """For a run's fingerprint: what only the running server knows. `stored` names those that the run has."""
        return {}

    def gauges(self) -> dict[str, float]:
        """Further values for `/metrics`."""
        return {}

    def unanswered(self, call: Call, error: MeshError) -> None:
        """Learn of a call that did not get into the queue, or whose caller left before the reply."""

    def unknown_route(self, method: str, path: str) -> MeshError:
        return MeshError("not_found", f"there is no route {method} {path}; see /docs", status=404)
