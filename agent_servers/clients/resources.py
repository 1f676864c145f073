"""An agent's side of a resources server: its tools, and one session for each rollout."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ng_core.background import Background
from ng_core.jsontext import Json, dumps, loads
from ng_core.leases import renew_forever
from ng_core.protocol.conversation import CALL_PATH, OPEN_PATH, TURN_PATH, EnvironmentTurn, Opening
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.failure import Progress, RolloutFailure
from ng_core.protocol.harness import (
    HARNESS_OPEN_PATH,
    HARNESS_RUN_PATH,
    HARNESS_STOP_PATH,
    HarnessExit,
    HarnessOrder,
    OpenedHarness,
)
from ng_core.protocol.headers import ROLLOUT_SESSION, ROLLOUT_TURN
from ng_core.protocol.picture_parts import ToolOutput
from ng_core.protocol.responses import CONSULTATIONS
from ng_core.protocol.rollout import Rollout
from ng_core.protocol.rows import check_score
from ng_core.protocol.sessions import ToolListing

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh


@dataclass
class Listing:
    """What `/tools` said. A server without that route is foreign, and has no lease."""

    tools: list[Json]
    stateless: bool = False
    lease: float | None = None
    speaks_first: bool = False
    answers: bool = False
    chooses_tools: bool = False

    @property
    def needs_opening(self) -> bool:
        """Whether the environment must be asked before the model is."""
        return self.speaks_first or self.answers or self.chooses_tools


class ResourcesClient:
    def __init__(self, mesh: "Mesh", key: str, *, tools_only: bool = False) -> None:
        self.mesh = mesh
        self.key = key
        self.tools_only = tools_only
        self._listing: Listing | None = None
        self._asking = asyncio.Lock()
        # The sessions that the server may hold.
        self.live: set[SessionClient] = set()
        self._background = Background()

    async def listing(self) -> Listing:
        if self._listing is None:
            async with self._asking:
                self._listing = self._listing or await self._ask()
        return self._listing

    def forget(self, listing: Listing) -> None:
        """Have the next rollout ask again."""
        if self._listing is listing:
            self._listing = None

    async def score(self, row: Json, rollout: Rollout, played: Json, *, may_redo: bool) -> Json:
        """Verify a response whose tool calls, if it has any, did not go to this server."""
        session = SessionClient(self, await self.listing(), row, rollout)
        try:
            await session.begin()
            return await session.score(played, may_redo=may_redo)
        finally:
            session.end()

    def close_later(self, rollout: Rollout) -> None:
        self._background.start(self._tell("/close_session", {}, rollout))

    async def _ask(self) -> Listing:
        try:
            reply = await self.mesh.call_json(self.key, "/tools")
        except MeshError as error:
            if error.status not in (404, 405):
                raise
            reply = {}
        if "session_lease" not in reply:
            return Listing([])
        listed = ToolListing.model_validate(reply)
        self._background.start(renew_forever(listed.session_lease, self._renew_sessions))
        hooks = listed.model_dump(include={"speaks_first", "answers", "chooses_tools"})
        return Listing(listed.tools, listed.stateless, listed.session_lease, **hooks)

    async def _renew_sessions(self) -> None:
        """A rollout may wait on its model for longer than a lease lasts."""
        by_replica: dict[int, list[Rollout]] = {}
        for session in self.live:
            replica = session.rollout.replica(len(self.mesh.book[self.key]))
            by_replica.setdefault(replica, []).append(session.rollout)
        for rollouts in by_replica.values():
            self._background.start(self._tell("/renew_sessions", {"ids": [r.id for r in rollouts]}, rollouts[0]))

    async def _tell(self, path: str, body: Json, rollout: Rollout) -> None:
        """If this fails, the lease ends the session, or its next call reports that it is gone."""
        with contextlib.suppress(MeshError):
            await self.mesh.call(self.key, path, dumps(body), rollout=rollout, wait=False)


@dataclass(eq=False)
class SessionClient:
    resources: ResourcesClient
    listing: Listing
    row: Json
    rollout: Rollout
    verified: bool = False

    @property
    def opened(self) -> bool:
        return self in self.resources.live

    @property
    def foreign(self) -> bool:
        return self.listing.lease is None

    @property
    def task(self) -> Json:
        """What the server needs of the row. An open session of ours has it already."""
        return {} if self.opened and not self.foreign else self.row

    async def begin(self) -> None:
        if self.foreign:  # Only these need the hop: ours take the task with the first call.
            seeded = await self._post("/seed_session", self.row)
            self.resources.live.add(self)
            if _has_a_lease(seeded):
                self.resources.forget(self.listing)
                message = "GET /tools did not reach this server, though it has that route; check any proxy before it"
                raise MeshError(ErrorType.BAD_REPLY, message, retryable=True, server=self.resources.key)

    async def open_conversation(self) -> Opening:
        try:
            return Opening.model_validate(loads(await self._post(OPEN_PATH, {"task": self.row})))
        finally:
            self.resources.live.add(self)

    async def user_turn(self, response: Json) -> EnvironmentTurn:
        so_far = {name: value for name, value in response.items() if name != CONSULTATIONS}
        return EnvironmentTurn.model_validate(loads(await self._post(TURN_PATH, {"response": so_far})))

    async def open_harness(self) -> OpenedHarness:
        try:
            return OpenedHarness.model_validate(loads(await self._post(HARNESS_OPEN_PATH, {"task": self.row})))
        except MeshError as error:
            if error.status == 404 and error.server == self.resources.key:
                message = f"'{self.resources.key}' has no sandbox to run a command in; use terminal_bench"
                raise MeshError(ErrorType.BAD_CONFIG, message, status=422) from None
            raise
        finally:
            self.resources.live.add(self)

    async def run_harness(self, order: HarnessOrder) -> HarnessExit:
        return HarnessExit.model_validate(loads(await self._post(HARNESS_RUN_PATH, order.model_dump())))

    async def stop_harness(self) -> None:
        await self._post(HARNESS_STOP_PATH, {})

    def end(self) -> None:
        if self.opened and not self.verified:
            self.resources.close_later(self.rollout)
        self.resources.live.discard(self)

    async def call_tool(self, name: str, arguments: Json) -> ToolOutput:
        first = {"task": self.task, "arguments": arguments, "tools_only": self.resources.tools_only}
        self.rollout.got_parts = False
        try:
            if self.listing.chooses_tools:
                reply = await self._post(CALL_PATH, {"name": name, "arguments": arguments})
            else:
                reply = await self._post(f"/{name}", arguments if self.opened else first)
        except MeshError as error:
            # How a FastAPI server refuses bad arguments, which is the model's mistake.
            if self.foreign and error.status in (400, 422):
                return dumps({"error": error.message}).decode()
            raise
        finally:
            self.resources.live.add(self)
        if len(reply) > (limit := self.resources.mesh.max_body_bytes):
            message = f"the reply of the tool {name} is over {limit} bytes (max_body_bytes)"
            raise MeshError(ErrorType.TOO_LARGE, message, status=502, server=self.resources.key)
        if self.rollout.got_parts:
            return list(loads(reply))
        try:
            return reply.decode(errors="surrogatepass")
        except UnicodeDecodeError:
            return reply.decode(errors="replace")

    async def score(self, played: Json, *, may_redo: bool) -> Json:
        """`played` and the verifier's fields. With `may_redo`, an error says if a new session would score the same."""
        mesh = self.resources.mesh
        key = self.resources.key
        body = dumps(self.task | {"response": played["response"]})
        try:
            verdict = await mesh.call_json(key, "/verify", body, rollout=self.rollout, headers=self._headers())
            self.verified = True
            check_score(verdict, key, self.row if self.foreign else None)
        except MeshError as error:
            alone = not self.foreign and (self.listing.stateless or not self.opened)
            progress = Progress(**played, verify_only=may_redo and alone)
            raise RolloutFailure.after(error, progress) from error.__cause__
        if self.foreign:
            verdict = {k: v for k, v in verdict.items() if k not in self.row or self.row[k] != v}
        # A foreign verifier echoes the row and the response in its own spelling.
        return played | {k: v for k, v in verdict.items() if k not in ("responses_create_params", *played)}

    async def _post(self, path: str, body: Json) -> bytes:
        resources = self.resources
        return await resources.mesh.call(
            resources.key, path, dumps(body), rollout=self.rollout, headers=self._headers()
        )

    def _headers(self) -> dict[str, str]:
        if self.foreign:
            return {}
        headers = {ROLLOUT_SESSION: "open" if self.opened else "new"}
        if self.rollout.turn > 1:
            headers[ROLLOUT_TURN] = str(self.rollout.turn)
        return headers


def _has_a_lease(seeded: bytes) -> bool:
    with contextlib.suppress(ValueError):
        return isinstance(reply := loads(seeded), dict) and "session_lease" in reply
    return False
