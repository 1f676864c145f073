"""Opens a session for each rollout, and makes it wait while the environment has no room."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from ng_core.client.http import HttpClient, NoReply, NotSent
from ng_core.jsontext import Json, loads
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, state_lost
from resources_servers.openenv.config import OpenEnvConfig
from resources_servers.openenv.connection import Connection, Refusal, StepResult
from resources_servers.openenv.hosts import Address, host_for

_MAX_REPLY_BYTES = 100 * 2**20
_SCHEMA_SECONDS = 60
_POLL_SECONDS = 0.1
# A server that is being restarted gets this long to come back.
_RECONNECT_SECONDS = 120


class Sessions:
    def __init__(self, config: OpenEnvConfig) -> None:
        self._config = config
        self._host = host_for(config)
        self._http = HttpClient(_MAX_REPLY_BYTES)
        self._room = asyncio.Semaphore(config.max_sessions)
        # Of the rollouts that a full server has turned away, only the first in line asks again.
        self._first_in_line = asyncio.Lock()

    async def action_schema(self) -> Json:
        async with self._host.server(seed=None) as address:
            url = f"{address.url}/schema"
            try:
                reply = await self._http.send(url, None, address.headers, timeout=_SCHEMA_SECONDS)
            except (NotSent, NoReply) as error:
                raise UsageError(f"no OpenEnv environment answers at {url}: {error}") from None
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return dict(loads(reply.body)["action"])
        raise UsageError(
            f"{url} answers with status {reply.status}, and not with the schemas of an OpenEnv environment"
        )

    @contextlib.asynccontextmanager
    async def open(self, reset_args: Json, seed: int | None) -> AsyncIterator[tuple[Connection, StepResult]]:
        """A connection to an environment that has been reset, and its first observation."""
        patience = self._config.timeout / 2
        give_up_at = asyncio.get_running_loop().time() + patience
        async with contextlib.AsyncExitStack() as stack:
            async with _waiting_for_room(give_up_at, patience):
                await stack.enter_async_context(self._room)
            address = await stack.enter_async_context(self._host.server(seed))
            opened = await self._try_reset(address, reset_args, stack)
            if not opened:
                async with _waiting_for_room(give_up_at, patience), self._first_in_line:
                    while not (opened := await self._try_reset(address, reset_args, stack)):
                        await asyncio.sleep(_POLL_SECONDS)
            yield opened

    async def aclose(self) -> None:
        await self._http.close()
        await self._host.aclose()

    async def _try_reset(
        self, address: Address, reset_args: Json, stack: contextlib.AsyncExitStack
    ) -> tuple[Connection, StepResult] | None:
        """None if the server is full. Otherwise `stack` closes the connection."""
        async with contextlib.AsyncExitStack() as attempt:
            connection = await self._connect(address)
            attempt.push_async_callback(connection.aclose)
            first = await connection.send("reset", reset_args)
            if isinstance(first, Refusal):
                if first.code == "CAPACITY_REACHED":
                    return None
                raise first.as_failure()
            stack.push_async_exit(attempt.pop_all())
            return connection, first

    async def _connect(self, address: Address) -> Connection:
        clock = asyncio.get_running_loop().time
        give_up_at = clock() + _RECONNECT_SECONDS
        while (socket := await self._http.open_socket(f"{address.url}/ws", address.headers)) is None:
            if not self._config.env_url:
                raise state_lost("the environment's process has ended before its episode began")
            if clock() > give_up_at:
                raise MeshError(ErrorType.UNREACHABLE, f"no OpenEnv environment answers at {address.url}/ws")
            await asyncio.sleep(_POLL_SECONDS)
        return Connection(socket)


@contextlib.asynccontextmanager
async def _waiting_for_room(give_up_at: float, patience: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout_at(give_up_at):
            yield
    except TimeoutError:
        message = f"the environment had no free session for {patience:g} s; run fewer rollouts at once"
        raise state_lost(message) from None
