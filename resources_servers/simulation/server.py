"""A simulator's routes. A rollout opens its environments, steps them with chunks of actions, and closes them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field

from starlette.routing import BaseRoute

from ng_core.background import alongside
from ng_core.leases import Leases
from ng_core.protocol.arrays import Spaces, pack, unpack
from ng_core.protocol.body import Done
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, bad_request, state_lost
from ng_core.protocol.headers import ROLLOUT_ID
from ng_core.server.base import Server
from ng_core.server.call import BinaryReply, Call
from ng_core.server.channel import Channel
from ng_core.server.routes import BINARY_BODY, Route
from resources_servers.simulation.actions import check_actions
from resources_servers.simulation.batch import Pool, Reset, Session
from resources_servers.simulation.config import SimulatorConfig
from resources_servers.simulation.process import ProcessFailure


@dataclass
class _Held:
    session: Session
    num_envs: int
    # A session does one thing at a time, and is not given back in the middle of one.
    busy: asyncio.Lock = field(default_factory=asyncio.Lock)


class SimulatorServer(Server):
    kind = "resources_servers"
    config: SimulatorConfig

    def simulator_name(self) -> str:
        """What messages call the environment."""
        raise NotImplementedError

    def make_pool(self) -> Pool:
        raise NotImplementedError

    def checked(self, request: Reset) -> Reset:
        """The request as the environments get it. Bad options are refused here, before they cost a process."""
        return request

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._open: Leases[_Held] = Leases(self.config.session_lease)
        self._taken = 0
        self._in_line = asyncio.Lock()
        self._freed = asyncio.Event()
        self._pool = self.make_pool()
        try:
            try:
                self._spaces = await self._pool.describe()
            except Exception as error:
                raise UsageError(f"can't make {self.simulator_name()}: {_cause_of(error)}") from None
            with alongside(self._open.expire_forever(lambda _, held: self._take_back(held))):
                yield
        finally:
            for held in self._open.values():
                if not held.busy.locked():
                    held.session.give_back()
            await self._pool.close()

    def routes(self) -> list[BaseRoute]:
        return [
            # Not limited, because resets that wait for room must not keep out the calls that make it.
            Route("POST", "/step", self.step, limited=False, response_class=BinaryReply, openapi_extra=BINARY_BODY),
            Channel("/step", lambda headers, _, body: self._step(headers, body)),
            Route("POST", "/reset", self.reset, response_class=BinaryReply),
            Route("GET", "/spaces", self.describe_spaces, limited=False),
            Route("POST", "/close_session", self.close_session, limited=False),
        ]

    def gauges(self) -> dict[str, float]:
        return {"sessions": len(self._open)}

    async def describe_spaces(self) -> Spaces:
        """The shapes of observations and actions."""
        return self._spaces

    async def reset(self, request: Reset, call: Call) -> BinaryReply:
        """Open this rollout's environments. The reply has their first observations, as a safetensors file."""
        key = _session_of(call.header_values)
        limit = self.config.max_envs
        if request.num_envs > limit:
            raise MeshError(
                ErrorType.BAD_CONFIG, f"num_envs is {request.num_envs}, above max_envs ({limit})", status=400
            )
        request = self.checked(request)
        async with self._in_line:
            await self._release(key)
            while self._taken + request.num_envs > limit:
                self._freed.clear()
                await self._freed.wait()
            self._taken += request.num_envs
            self._open.add(key, held := _Held(self._pool.new_session(), request.num_envs))
        async with held.busy:
            with self._guarded(key, held):
                return BinaryReply(pack(await held.session.reset(request)))

    async def step(self, call: Call) -> BinaryReply:
        """A chunk of actions for each environment in; observations and rewards out. Both are safetensors files."""
        return BinaryReply(await self._step(call.header_values, call.data))

    async def _step(self, headers: Mapping[str, str], body: bytes) -> bytes:
        key = _session_of(headers)
        if held := self._open.peek(key):
            async with held.busy:
                if self._open.renew(key) is held:
                    arrays = unpack(body)
                    check_actions(arrays.get("action"), self._spaces, held.session.running)
                    with self._guarded(key, held):
                        return pack(await held.session.step(arrays["action"]))
        raise state_lost("this rollout's environments are gone: the server has restarted, or session_lease ran out")

    async def close_session(self, call: Call) -> Done:
        """Give this rollout's environments back."""
        await self._release(_session_of(call.header_values))
        return Done()

    async def _release(self, key: str) -> None:
        if held := self._open.peek(key):
            async with held.busy:
                if self._open.peek(key) is held:
                    self._open.pop(key)
                    self._take_back(held)

    def _take_back(self, held: _Held) -> None:
        held.session.give_back()
        self._taken -= held.num_envs
        self._freed.set()

    @contextlib.contextmanager
    def _guarded(self, key: str, held: _Held) -> Iterator[None]:
        """After a fault nothing is known of these environments, so they are not used again."""
        try:
            with self._open.in_use(key):
                yield
        except BaseException as error:
            held.session.discard()
            self._open.pop(key)
            self._take_back(held)
            if isinstance(error, asyncio.CancelledError):
                raise
            message = f"{self.simulator_name()} failed: {_cause_of(error)}"
            raise MeshError(ErrorType.ENVIRONMENT_ERROR, message) from error


def _cause_of(error: BaseException) -> str:
    return str(error) if isinstance(error, ProcessFailure) else f"{type(error).__name__}: {error}"


def _session_of(headers: Mapping[str, str]) -> str:
    if not (key := headers.get(ROLLOUT_ID)):
        raise bad_request("name the rollout in the header X-Rollout-Id")
    return key
