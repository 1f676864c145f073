"""Environments that step together. Their arrays are those of the routes."""

from typing import Annotated, Protocol

from pydantic import BaseModel, Field

from ng_core.config.schema import Count
from ng_core.jsontext import Json
from ng_core.protocol.arrays import Array, Arrays, Spaces


class Reset(BaseModel, extra="forbid", defer_build=True):
    """With `autoreset`, an environment whose episode ends begins the next at once. Otherwise it drops out."""

    num_envs: Count = 1
    # Of the first environment. The others get the numbers that follow.
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    options: Json | None = None
    autoreset: bool = False
    video: bool = False


class Batch(Protocol):
    """What one process simulates, for one rollout after another."""

    def describe(self) -> Spaces: ...

    def reset(self, request: Reset) -> Arrays: ...

    def step(self, actions: Array) -> Arrays:
        """The observations are those of the environments that go on, then the last ones of truncated episodes."""

    def close(self) -> None: ...


class Session(Protocol):
    """One rollout's environments, as the server sees them."""

    @property
    def running(self) -> int:
        """How many take the next actions."""

    async def reset(self, request: Reset) -> Arrays: ...

    async def step(self, actions: Array) -> Arrays: ...

    def give_back(self) -> None:
        """Keep the environments for later rollouts, because making one can cost more than an episode."""

    def discard(self) -> None: ...


class Pool(Protocol):
    """Where a server's environments live."""

    async def describe(self) -> Spaces: ...

    def new_session(self) -> Session: ...

    async def close(self) -> None: ...
