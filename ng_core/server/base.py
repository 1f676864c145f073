"""The base of every server. `ng_core.server.app` makes a FastAPI app of it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel

from ng_core.client.directory import Directory
from ng_core.config.schema import Implementation, ServerConfig
from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.scrubbing import Scrubber

if TYPE_CHECKING:
    from starlette.routing import BaseRoute

    from ng_core.client.mesh import Mesh
    from ng_core.server.call import Call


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


class Health(BaseModel, defer_build=True):
    status: Literal["ok"] = "ok"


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

    def routes(self) -> Sequence["BaseRoute"]:
        """They are tried in order, so the busiest comes first."""
        raise NotImplementedError

    def implementation(self) -> type:
        """The class that its `app.py` defines."""
        return type(self)

    async def health(self) -> Health:
        """Answers 200 once the server is ready."""
        return Health()

    async def digests_in_use(self, stored: list[str]) -> dict[str, str]:
        """For a run's fingerprint: what only the running server knows. `stored` names those that the run has."""
        return {}

    def gauges(self) -> dict[str, float]:
        """Further values for `/metrics`."""
        return {}

    def note_failure(self, call: "Call", error: MeshError) -> None:
        """Learn of a call that has failed, or whose caller has left, whether or not it reached its handler."""

    def error_body(self, call: "Call", status: int, body: Json) -> Json:
        """A route of someone else's API may give an error that API's form."""
        return body

    def unknown_route(self, method: str, path: str) -> MeshError:
        return MeshError(ErrorType.NOT_FOUND, f"there is no route {method} {path}; see /docs")
