"""What a way of moving weights is."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from ng_core.protocol.weights import Adapter, Push

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh


class Transport(Protocol):
    # For the log, after "weights go".
    name: str
    # Whether a sampler that restarts finds the last weights by itself.
    is_durable: bool

    async def stage(self) -> None:
        """Take a copy of the learner's weights, which stays as it is while the learner goes on."""

    async def push(self, version: int) -> None:
        """Have every replica of the sampler load that copy. It can be repeated."""

    def close(self) -> None:
        return


@dataclass(frozen=True)
class Destination:
    """A model server, and the adapter that it is sent, if it is not sent whole weights."""

    mesh: "Mesh"
    key: str
    adapter: Adapter | None = None

    @property
    def replicas(self) -> range:
        return range(len(self.mesh.book[self.key]))

    async def push(self, replica: int, version: int, *, wait: bool = True, **source: Any) -> None:
        body = Push(version=version, adapter=self.adapter, **source).model_dump_json(exclude_none=True)
        await self.mesh.call(self.key, "/weights", body.encode(), replica=replica, wait=wait)
