"""An agent's side of a resources server: its tools, and one session for each rollout."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ng_core.errors import MeshError, did_you_mean
from ng_core.jsontext import Json, dumps
from ng_core.rollout import Rollout
from ng_core.wire import RESERVED_TOOL_NAMES, ROLLOUT_SESSION

if TYPE_CHECKING:
    from ng_core.mesh import Mesh


@dataclass(frozen=True)
class Listing:
    """What `/tools` said. A server without that route is foreign, and has no lease."""

    tools: list[Json]
    stateless: bool = False
    lease: float | None = None


class Resources:
    def __init__(self, mesh: "Mesh", key: str) -> None:
        self.mesh, self.key = mesh, key
        self._listing: Listing | None = None
        self._asking = asyncio.Lock()
        self._sessions: set[Session] = set()
        self._background: set[asyncio.Task[None]] = set()

    async def listing(self) -> Listing:
        if self._listing is None:
            async with self._asking:
                self._listing = self._listing or await self._ask()
        return self._listing

    @contextlib.contextmanager
    def session(self, listing: Listing, row: Json, rollout: Rollout) -> Iterator["Session"]:
        session = Session(self, listing, row, rollout)
        self._sessions.add(session)
        try:
            yield session
        finally:
            self._sessions.discard(session)
            if session.opened and not session.verified:
                self._in_background(self._tell("/close_session", {}, rollout))

    async def _ask(self) -> Listing:
        try:
            reply = await self.mesh.call_json(self.key, "/tools")
        except MeshError as error:
            if error.status not in (404, 405):
                raise
            reply = {}
        if "session_lease" not in reply:
            return Listing([])
        self._in_background(self._renew_forever(reply["session_lease"]))
        return Listing(reply["tools"], reply["stateless"], reply["session_lease"])

    async def _renew_forever(self, lease: float) -> None:
        """A rollout may wait on its model for longer than a lease lasts."""
        while True:
            await asyncio.sleep(lease / 4)
            by_replica: dict[int, list[Rollout]] = {}
            for session in self._sessions:
                if session.opened:
                    replica = session.rollout.replica(len(self.mesh.book[self.key]))
                    by_replica.setdefault(replica, []).append(session.rollout)
            for rollouts in by_replica.values():
                self._in_background(self._tell("/renew_sessions", {"ids": [r.id for r in rollouts]}, rollouts[0]))

    async def _tell(self, path: str, body: Json, rollout: Rollout) -> None:
        """If this fails, the lease ends the session, or its next call reports that it is gone."""
        with contextlib.suppress(MeshError):
            await self.mesh.call(self.key, path, dumps(body), rollout=rollout, wait=False)

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)


@dataclass(eq=False)
class Session:
    resources: Resources
    listing: Listing
    row: Json
    rollout: Rollout
    opened: bool = False
    verified: bool = False

    @property
    def foreign(self) -> bool:
        return self.listing.lease is None

    @property
    def can_verify_alone(self) -> bool:
        """Whether a new session would give this rollout the same score."""
        return not self.foreign and (self.listing.stateless or not self.opened)

    async def begin(self, declared: list[Json]) -> None:
        if self.foreign:  # Only these need the hop: ours take the task with the first call.
            await self._post("/seed_session", self.row)
            self.opened = True
        elif declared is not self.listing.tools:
            # Now, or only the rollouts in which the model calls it would fail.
            offered = [tool["name"] for tool in self.listing.tools]
            names = {tool["name"] for tool in declared if tool["type"] == "function"} - RESERVED_TOOL_NAMES
            if lacking := names.difference(offered):
                message = f"there is no tool '{min(lacking)}' as the row declares{did_you_mean(min(lacking), offered)}"
                raise MeshError("invalid_task", message, status=422, server=self.resources.key)

    async def call_tool(self, name: str, arguments: Json) -> str:
        body = arguments if self.opened else {"task": self.row, "arguments": arguments}
        try:
            reply = await self._post(f"/{name}", body)
        except MeshError as error:
            # How a FastAPI server refuses bad arguments, which is the model's mistake.
            if self.foreign and error.status in (400, 422):
                return dumps({"error": error.message}).decode()
            raise
        finally:
            self.opened = True
        try:
            return reply.decode(errors="surrogatepass")
        except UnicodeDecodeError:
            return reply.decode(errors="replace")

    async def verify(self, response: Json) -> Json:
        resources, body = self.resources, dumps(self.row | {"response": response})
        verdict = await resources.mesh.call_json(
            resources.key, "/verify", body, rollout=self.rollout, headers=self._headers()
        )
        self.verified = True
        return verdict

    async def _post(self, path: str, body: Json) -> bytes:
        resources = self.resources
        return await resources.mesh.call(
            resources.key, path, dumps(body), rollout=self.rollout, headers=self._headers()
        )

    def _headers(self) -> dict[str, str]:
        return {} if self.foreign else {ROLLOUT_SESSION: "open" if self.opened else "new"}
