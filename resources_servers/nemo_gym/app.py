"""One of NeMo Gym's own resources servers, run in its interpreter and served to our agents as one of ours."""

import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from fastapi.responses import PlainTextResponse

from ng_core.background import Background, alongside
from ng_core.environment import Verdict
from ng_core.jsontext import Json
from ng_core.leases import Leases
from ng_core.protocol.body import Done
from ng_core.protocol.conversation import (
    CALL_PATH,
    OPEN_PATH,
    EnvironmentTurn,
    Opening,
    OpenRequest,
    ToolRequest,
    TurnRequest,
)
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request, state_lost
from ng_core.protocol.headers import ROLLOUT_ID, ROLLOUT_SESSION
from ng_core.protocol.rollout import Rollout
from ng_core.protocol.rows import VerifyRequest
from ng_core.protocol.sessions import Renewal, ToolListing
from ng_core.protocol.stepping import RESET_PATH, STEP_PATH
from ng_core.server.base import Server
from ng_core.server.call import Call, JsonReply
from ng_core.server.routes import Route
from resources_servers.nemo_gym.config import NemoGymConfig
from resources_servers.nemo_gym.process import NemoGymProcess
from resources_servers.nemo_gym.relay import ModelRelay
from resources_servers.nemo_gym.requirements import missing_requirements
from resources_servers.nemo_gym.session import Session

logger = logging.getLogger(__name__)


class NemoGymServer(Server):
    """NeMo Gym answers an unknown cookie with a fresh session, so the list of open sessions is kept here."""

    kind = "resources_servers"
    config: NemoGymConfig

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._sessions = Leases[Session](self.config.session_lease)
        self._closing = Background()
        self._process = NemoGymProcess(self.config, self.context)
        mesh = self.context.connect()
        self._relay = ModelRelay(self.config, self.context, mesh)
        async with aclosing(mesh), self._relay.serving() as model_blocks, self._process.running(model_blocks):
            self._is_stateless = (await self._process.send("/reverify_mode")).body == b'"stateless"'
            if missing := missing_requirements(self.config.package, self.config.nemo_gym_server):
                logger.warning("it lists packages that are not installed, and may need them: %s", ", ".join(missing))
            with alongside(self._sessions.expire_forever(lambda _, session: self._closing.start(session.close()))):
                yield

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/verify", self.verify, response_model=Verdict),
            Route("POST", OPEN_PATH, self.seed, response_model=Opening),
            Route("POST", CALL_PATH, self.call_tool, response_class=PlainTextResponse),
            Route("POST", RESET_PATH, self.reset, response_model=EnvironmentTurn),
            Route("POST", STEP_PATH, self.step, response_model=EnvironmentTurn),
            Route("GET", "/tools", self.list_tools, limited=False),
            Route("POST", "/close_session", self.close_session, limited=False),
            Route("POST", "/renew_sessions", self.renew_sessions, limited=False),
        ]

    def gauges(self) -> dict[str, float]:
        return {"sessions_open": len(self._sessions)}

    async def list_tools(self) -> ToolListing:
        """There are none to list, because each row declares its own."""
        lease = self.config.session_lease
        return ToolListing(tools=[], stateless=self._is_stateless, session_lease=lease, chooses_tools=True)

    async def seed(self, body: OpenRequest, call: Call) -> JsonReply:
        """Start a session from a row, through NeMo Gym's `/seed_session`."""
        session = self._start(call, body.task)
        await session.seed()
        return JsonReply(Opening(tools=session.tools).model_dump())

    async def call_tool(self, body: ToolRequest, call: Call) -> PlainTextResponse:
        """Call a tool that the row declares."""
        return PlainTextResponse(await self._session(call).call_tool(body.name, body.arguments))

    async def reset(self, body: OpenRequest, call: Call) -> JsonReply:
        """Start an episode of reset and step from a row, and give its first observation."""
        return JsonReply((await self._start(call, body.task).reset()).model_dump())

    async def step(self, body: TurnRequest, call: Call) -> JsonReply:
        """Answer one reply of the model's, with or without tool calls."""
        return JsonReply((await self._session(call).step(call.fields["response"])).model_dump())

    async def verify(self, body: VerifyRequest, call: Call) -> JsonReply:
        """Score a rollout, and close its session."""
        is_open = call.header_values.get(ROLLOUT_SESSION) == "open"
        used_tools = any(item.type == "function_call_output" for item in body.response.output)
        if used_tools and not (is_open or self._is_stateless):
            message = "the model has called tools, and NeMo Gym does not say that this server keeps no state"
            raise MeshError(ErrorType.NOT_REPLAYABLE, message)
        row = {name: value for name, value in call.fields.items() if name != "response"}
        session = self._session(call) if is_open else self._new_session(call, row)
        try:
            if not is_open:
                await session.seed()
            return JsonReply(await session.verify(call.fields["response"], self.context.key))
        finally:
            await self.close_session(call)

    async def close_session(self, call: Call) -> Done:
        """Close the caller's session without a score."""
        if session := self._sessions.pop(call.header_values.get(ROLLOUT_ID, "")):
            self._closing.start(session.close())
        return Done()

    async def renew_sessions(self, renewal: Renewal) -> Done:
        """Extend the leases of these sessions."""
        for session_id in renewal.ids:
            self._sessions.renew(session_id)
        return Done()

    def _new_session(self, call: Call, row: Json) -> Session:
        rollout = Rollout.of_request(call.header_values)
        return Session(rollout, row, self._process, self._relay, self.config.call_timeout)

    def _start(self, call: Call, row: Json) -> Session:
        if ROLLOUT_ID not in call.header_values:
            raise bad_request(f"a session needs the header {ROLLOUT_ID}")
        session = self._new_session(call, row)
        self._sessions.add(call.header_values[ROLLOUT_ID], session)
        return session

    def _session(self, call: Call) -> Session:
        if (session := self._sessions.renew(call.header_values.get(ROLLOUT_ID, ""))) is None:
            raise state_lost("this rollout's session is gone: the server restarted, or its lease ran out")
        return session
