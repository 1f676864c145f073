"""Serve an `Environment` over HTTP, to our agents and to NeMo Gym's.

Our agents send `X-Rollout-Session`, and the task along with their first call. Any other caller seeds a
session first and is known by its cookie or its `X-Rollout-Id`."""

import re
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Annotated, Any

import fastapi
from fastapi.responses import PlainTextResponse
from pydantic import JsonValue, SkipValidation

from ng_core.background import alongside
from ng_core.environment import Environment, EnvironmentConfig, ToolError, Verdict
from ng_core.jsontext import Json, dumps
from ng_core.protocol.body import Body, Done, check
from ng_core.protocol.conversation import (
    CALL_PATH,
    EPISODE_HAS_ENDED,
    OPEN_PATH,
    TURN_PATH,
    EnvironmentTurn,
    Opening,
    OpenRequest,
    ToolRequest,
    TurnRequest,
)
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, bad_request, did_you_mean, state_lost
from ng_core.protocol.harness import (
    HARNESS_OPEN_PATH,
    HARNESS_RUN_PATH,
    HARNESS_STOP_PATH,
    HarnessExit,
    HarnessOrder,
    OpenedHarness,
)
from ng_core.protocol.headers import EPISODE_ENDED, ROLLOUT_ID, ROLLOUT_SESSION, ROLLOUT_TURN, TOOL_PARTS
from ng_core.protocol.responses import Response
from ng_core.protocol.rows import VerifyRequest
from ng_core.protocol.sessions import FirstCall, Renewal, SeededSession, ToolListing
from ng_core.server.base import Context, Server
from ng_core.server.call import Call, JsonReply
from ng_core.server.routes import Route
from resources_servers.hosting.conversations import Conversations
from resources_servers.hosting.harness import HarnessHost
from resources_servers.hosting.results import tool_result, verdict_fields, with_turn_rewards
from resources_servers.hosting.sessions import Result, Session, Sessions
from resources_servers.hosting.tools import SchemaTool, Tool, Toolbox


class EnvironmentServer(Server):
    config: EnvironmentConfig

    def __init__(self, environment: type[Environment[Any]], config: EnvironmentConfig, context: Context) -> None:
        super().__init__(config, context)
        self.environment = environment
        self.sessions = Sessions(environment, config, context)
        self.tools = self.sessions.tools
        self.conversations = Conversations(self.sessions, stateless=environment.stateless)
        for tool in self.tools.values():
            if tool.timeout and tool.timeout >= config.timeout:
                limits = f"{tool.timeout:g} s, must be less than the server's timeout, {config.timeout:g} s"
                raise UsageError(f"the time limit of the tool '{tool.name}', {limits}")
        # Cookies ignore ports, so each server needs a name of its own.
        self._cookie_name = f"ng_session_{context.key}"
        self._cookie = re.compile(rf"(?:^|;\s*){re.escape(self._cookie_name)}=([\w.-]+)", re.ASCII)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with self.environment.lifespan(self.config) as self.sessions.shared, AsyncExitStack() as stack:
            await self._add_further_tools(stack)
            try:
                with alongside(self.sessions.expire_forever()):
                    yield
            finally:
                await self.sessions.close_all()

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/verify", self.verify, response_model=Verdict),
            *map(self._tool_route, self.tools.values()),
            Route("POST", TURN_PATH, self.take_turn, response_model=EnvironmentTurn),
            Route("POST", OPEN_PATH, self.open_conversation, response_model=Opening),
            Route("POST", CALL_PATH, self.call_chosen_tool, response_model=JsonValue, other_replies=("text/plain",)),
            *self._harness_routes(),
            Route("GET", "/tools", self.list_tools, limited=False),
            Route("POST", "/seed_session", self.seed_session),
            Route("POST", "/close_session", self.close_session, limited=False),
            Route("POST", "/renew_sessions", self.renew_sessions, limited=False),
        ]

    def implementation(self) -> type:
        return self.environment

    def gauges(self) -> dict[str, float]:
        return {"sessions_open": len(self.sessions.open)}

    def unknown_route(self, method: str, path: str) -> MeshError:
        if method != "POST":
            return super().unknown_route(method, path)
        message = f"this environment has no tool '{path[1:]}'{did_you_mean(path[1:], self.tools)}"
        return MeshError(ErrorType.NOT_FOUND, message)

    async def list_tools(self) -> ToolListing:
        """The tools, as a request declares them."""
        tools = [tool.declaration() for tool in self.tools.values()]
        hooks = self.sessions.hooks
        return ToolListing(
            tools=tools,
            stateless=self.environment.stateless,
            session_lease=self.config.session_lease,
            speaks_first=hooks.speaks_first,
            answers=hooks.answers,
            chooses_tools=hooks.chooses_tools,
        )

    async def open_conversation(self, body: OpenRequest, call: Call) -> JsonReply:
        """Start a session from a row, and give the environment's opening turn and this rollout's tools."""
        session_id, _ = self._identify(call, fresh=True)
        try:
            _, opening = await self.conversations.open(session_id, body.task)
        except BaseException:
            await self.sessions.close(session_id)
            raise
        return JsonReply(opening.model_dump())

    async def take_turn(self, body: TurnRequest, call: Call) -> JsonReply:
        """Answer a reply that called no tool."""
        turn = await self.conversations.answer(self._opened_session(call), body.response)
        return JsonReply(turn.model_dump())

    async def call_chosen_tool(self, body: ToolRequest, call: Call) -> fastapi.Response:
        """Call a tool that `tools_for_rollout` has given this rollout."""
        return await self._reply_of_tool(self._opened_session(call), body.name, body.arguments, call)

    async def open_harness(self, body: OpenRequest, call: Call) -> OpenedHarness:
        """Start a session from a row, with a sandbox that is ready for a command-line agent."""
        session_id, _ = self._identify(call, fresh=True)
        try:
            session = await self.sessions.start(session_id, body.task)
            return await self.sessions.run(session, "open_harness", _host_of(session).open_harness, _as_it_is)
        except BaseException:
            await self.sessions.close(session_id)
            raise

    async def run_harness(self, order: HarnessOrder, call: Call) -> HarnessExit:
        """Run the command until it ends or is stopped, and relay its calls to the model."""
        _, session = self._identify(call)
        run = partial(_host_of(session).run_harness, order)
        assert session
        return await self.sessions.run(session, "run_harness", run, _as_it_is)

    async def stop_harness(self, call: Call) -> Done:
        """End the command, because its time is up."""
        _, session = self._identify(call)
        await _host_of(session).stop_harness()
        return Done()

    async def seed_session(self, row: Body, call: Call) -> SeededSession:
        """Start a session from a row."""
        session_id, _ = self._identify(call, fresh=True)
        await self.sessions.start(session_id, call.fields)
        return SeededSession(session_lease=self.config.session_lease)

    async def verify(self, body: VerifyRequest, call: Call) -> JsonReply:
        """Score a rollout, and close its session."""
        session_id, session = self._identify(call)
        row = call.fields
        ours = ROLLOUT_SESSION in call.header_values
        if not (session or ours or self.environment.stateless) and self._used_tools(body.response):
            raise state_lost("the response has tool calls, but the request names no open session")
        try:
            task = {name: value for name, value in row.items() if name != "response"}
            if self._needs_replay(session):
                session = await self.conversations.replay(session_id, task, body.response)
            else:
                session = session or await self.sessions.start(session_id, task)
                _note_turn(session, call)
            verdict = await self.score(session, body.response)
        finally:
            await self.sessions.close(session_id)
        # NeMo Gym's agents return this reply as their own. Ours still have the row.
        return JsonReply(verdict if ours else row | verdict)

    async def close_session(self, call: Call) -> Done:
        """Close the caller's session without a score."""
        await self.sessions.close(self._session_cookie(call) or call.header_values.get(ROLLOUT_ID, ""))
        return Done()

    async def renew_sessions(self, renewal: Renewal) -> Done:
        """Extend the leases of these sessions."""
        for session_id in renewal.ids:
            self.sessions.open.renew(session_id)
        return Done()

    async def run_tool(self, session: Session, name: str, arguments: Json) -> str | bytes | list[Json]:
        """The result as text, as JSON in bytes, or as parts. The model's own mistake is a result too."""
        tools = self.tools if session.tools is None else session.tools
        try:
            if session.episode.ended:
                raise ToolError(EPISODE_HAS_ENDED)
            if (tool := tools.get(name)) is None:
                raise ToolError(f"unknown tool '{name}'; the tools are: {', '.join(tools) or 'none'}")
            work = tool.bind(session.environment, arguments)
            if tool.timeout:
                work = partial(session.invoke_within, tool.timeout, name, work)
            return await self.sessions.run(session, name, work, tool_result, is_tool=True)
        except ToolError as error:
            return dumps({"error": str(error)})

    async def score(self, session: Session, response: Response) -> Json:
        """The verdict's fields."""
        episode = session.episode

        def finish(result: Any) -> Json:
            verdict = verdict_fields(result, self.config.reward_weights)
            return with_turn_rewards(verdict, episode.rewards, episode.turn) if episode.rewards else verdict

        return await self.sessions.run(session, "verify", partial(session.environment.verify, response), finish)

    def _needs_replay(self, session: Session | None) -> bool:
        is_unplayed = not (session and session.is_opened)
        return self.sessions.hooks.converses and is_unplayed and not self.environment.stateless

    def _harness_routes(self) -> list[Route]:
        if not issubclass(self.environment, HarnessHost):
            return []
        return [
            Route("POST", HARNESS_OPEN_PATH, self.open_harness),
            # Time in a queue would count against the command's limit.
            Route("POST", HARNESS_RUN_PATH, self.run_harness, limited=False),
            Route("POST", HARNESS_STOP_PATH, self.stop_harness, limited=False),
        ]

    def _tool_route(self, tool: Tool | SchemaTool) -> Route:
        # The tool checks them itself, because arguments that don't fit are the model's mistake, and no failed call.
        unchecked = Annotated[tool.arguments, SkipValidation]  # type: ignore[name-defined]

        async def call_tool(arguments: unchecked, call: Call) -> fastapi.Response:
            return await self._call_tool(tool, call)

        return Route(
            "POST",
            f"/{tool.name}",
            call_tool,
            name=tool.name,
            description=tool.description,
            response_model=JsonValue,
            other_replies=("text/plain",),
        )

    async def _call_tool(self, tool: Tool | SchemaTool, call: Call) -> fastapi.Response:
        session_id, session = self._identify(call)
        if call.header_values.get(ROLLOUT_SESSION) == "new":
            first = check(FirstCall, call.fields)
            session = await self.sessions.start(session_id, first.task, tools_only=first.tools_only)
            arguments = first.arguments
        else:
            session = session or await self.sessions.start(session_id, {})
            arguments = call.fields
        _note_turn(session, call)
        return await self._reply_of_tool(session, tool.name, arguments, call)

    async def _reply_of_tool(self, session: Session, name: str, arguments: Json, call: Call) -> fastapi.Response:
        result = await self.run_tool(session, name, arguments)
        if session.episode.ended:
            call.reply_headers.append((EPISODE_ENDED.encode(), b"true"))
        if isinstance(result, list):
            call.reply_headers.append((TOOL_PARTS.encode(), b"true"))
            return JsonReply(dumps(result))
        if isinstance(result, str):
            return PlainTextResponse(result.encode(errors="surrogatepass"))
        return JsonReply(result)

    def _opened_session(self, call: Call) -> Session:
        _, session = self._identify(call)
        if not (session and session.is_opened):
            raise state_lost(f"this rollout has no conversation: {OPEN_PATH} starts one")
        _note_turn(session, call)
        return session

    async def _add_further_tools(self, stack: AsyncExitStack) -> None:
        further = list(self.sessions.shared.tools) if isinstance(self.sessions.shared, Toolbox) else []
        for name, server in self.config.mcp_servers.items():
            from resources_servers.hosting.mcp_tools import tools_from

            further += await stack.enter_async_context(tools_from(name, server, self.config.timeout))
        for tool in further:
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise UsageError(
                    f"two tools are named '{tool.name}'; rename one, or leave it out of its server's `tools`"
                )

    def _identify(self, call: Call, *, fresh: bool = False) -> tuple[str, Session | None]:
        """The caller's session id, and its session unless this is its first call."""
        state = call.header_values.get(ROLLOUT_SESSION)
        cookie = None if fresh or state else self._session_cookie(call)
        session_id = cookie or call.header_values.get(ROLLOUT_ID) or secrets.token_hex(16)
        if not state and re.fullmatch(r"[\w.-]+", session_id, re.ASCII):
            # On every reply, because older NeMo Gym agents keep only the last one's cookies.
            call.reply_headers.append((b"set-cookie", f"{self._cookie_name}={session_id}; Path=/; HttpOnly".encode()))
        session = self.sessions.open.peek(session_id)
        if session is None and not fresh and (cookie or state == "open"):
            raise state_lost("this rollout's session is gone: the server restarted, or its lease ran out")
        return session_id, session

    def _session_cookie(self, call: Call) -> str | None:
        match = self._cookie.search(call.header_values.get("cookie", ""))
        return match[1] if match else None

    def _used_tools(self, response: Response) -> bool:
        return any(item.name in self.tools or self.sessions.hooks.chooses_tools for item in response.tool_calls)


def _host_of(session: Session | None) -> HarnessHost:
    if not (session and isinstance(session.environment, HarnessHost)):
        raise state_lost(f"this rollout has no sandbox: {HARNESS_OPEN_PATH} starts one")
    return session.environment


def _as_it_is(result: Result) -> Result:
    return result


def _note_turn(session: Session, call: Call) -> None:
    """A caller that does not count the model's turns has all of their rewards go to one."""
    turn = call.header_values.get(ROLLOUT_TURN, "1")
    if not (turn.isdecimal() and len(turn) < 7):
        raise bad_request(f"{ROLLOUT_TURN} must be a whole number under a million")
    session.episode.turn = max(session.episode.turn, int(turn))
