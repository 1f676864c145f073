"""Serve an `Environment` over HTTP, to our agents and to NeMo Gym's.

Our agents send `X-Rollout-Session`, and the task along with their first call. Any other caller seeds a
session first and is known by its cookie or its `X-Rollout-Id`.
"""

import json
import math
import re
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from ng_core.background import alongside
from ng_core.config.tree import leaves
from ng_core.environment import Environment, EnvironmentConfig, ToolError, Verdict
from ng_core.jsontext import Json, dumps
from ng_core.protocol.errors import MeshError, UsageError, describe_invalid, did_you_mean, state_lost
from ng_core.protocol.wire import OUTPUT_FIELDS, ROLLOUT_ID, ROLLOUT_SESSION, Body, Response, VerifyRequest, check
from ng_core.server.base import Call, Context, Route, Server
from resources_servers.hosting.sessions import Session, Sessions
from resources_servers.hosting.tools import SchemaTool, Tool, Toolbox, tools_of

_NOT_FOR_VERDICTS = OUTPUT_FIELDS - {"reward"} | {"responses_create_params", "agent_ref"}


class FirstCall(Body):
    task: Json
    arguments: Json
    tools_only: bool = False


class Renewal(Body):
    ids: list[str]


class EnvironmentServer(Server):
    config: EnvironmentConfig

    def __init__(self, environment: type[Environment[Any]], config: EnvironmentConfig, context: Context) -> None:
        super().__init__(config, context)
        self.environment = environment
        self.tools: dict[str, Tool | SchemaTool] = {**tools_of(environment)}
        self.sessions = Sessions(environment, config, context)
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
            Route("GET", "/tools", self.list_tools, summary="The tools, as a request declares them", limited=False),
            Route("POST", "/seed_session", self.seed_session, Body, summary="Start a session from a row"),
            *(
                Route("POST", f"/{name}", partial(self.call_tool, tool), tool.arguments, summary=tool.description)
                for name, tool in self.tools.items()
            ),
            Route("POST", "/verify", self.verify, VerifyRequest, Verdict, "Score a rollout and close its session"),
            Route("POST", "/close_session", self.close_session, summary="Close without a score", limited=False),
            Route("POST", "/renew_sessions", self.renew_sessions, Renewal, summary="Extend leases", limited=False),
        ]

    def gauges(self) -> dict[str, float]:
        return {"sessions_open": len(self.sessions.open)}

    def unknown_route(self, method: str, path: str) -> MeshError:
        if method != "POST":
            return super().unknown_route(method, path)
        message = f"this environment has no tool '{path[1:]}'{did_you_mean(path[1:], self.tools)}"
        return MeshError("not_found", message, status=404)

    async def list_tools(self, call: Call) -> Json:
        tools = [tool.declaration() for tool in self.tools.values()]
        about = {"stateless": self.environment.stateless, "reads_request": self.sessions.reads_request}
        return {"tools": tools, **about, "session_lease": self.config.session_lease}

    async def seed_session(self, call: Call) -> Json:
        session_id, _ = self._identify(call, fresh=True)
        await self.sessions.start(session_id, call.json())
        # An agent of ours that seeds a session has missed `/tools`, and learns that from this.
        return {"session_lease": self.config.session_lease}

    async def call_tool(self, tool: Tool | SchemaTool, call: Call) -> Any:
        session_id, session = self._identify(call)
        if call.headers.get(ROLLOUT_SESSION) == "new":
            first = check(FirstCall, call.json())
            session, arguments = (
                await self.sessions.start(session_id, first.task, tools_only=first.tools_only),
                first.arguments,
            )
        else:
            session, arguments = session or await self.sessions.start(session_id, {}), call.json()
        try:
            return await self.sessions.run(session, tool.name, tool.bind(session.environment, arguments), _tool_result)
        except ToolError as error:
            return {"error": str(error)}

    async def verify(self, call: Call) -> Json:
        session_id, session = self._identify(call)
        row = call.json()
        response = check(VerifyRequest, row).response
        ours = ROLLOUT_SESSION in call.headers
        if not (session or ours or self.environment.stateless) and self._used_tools(response):
            raise state_lost("the response has tool calls, but the request names no open session")
        try:
            task = {name: value for name, value in row.items() if name != "response"}
            session = session or await self.sessions.start(session_id, task)
            verdict: Json = await self.sessions.run(
                session, "verify", partial(session.environment.verify, response), _verdict_fields
            )
        finally:
            await self.sessions.close(session_id)
        # NeMo Gym's agents return this reply as their own. Ours still have the row.
        return verdict if ours else row | verdict

    async def close_session(self, call: Call) -> Json:
        await self.sessions.close(self._session_cookie(call) or call.headers.get(ROLLOUT_ID, ""))
        return {}

    async def renew_sessions(self, call: Call) -> Json:
        for session_id in check(Renewal, call.json()).ids:
            if session := self.sessions.open.get(session_id):
                session.last_used = time.monotonic()
        return {}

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
        state = call.headers.get(ROLLOUT_SESSION)
        cookie = None if fresh or state else self._session_cookie(call)
        session_id = cookie or call.headers.get(ROLLOUT_ID) or secrets.token_hex(16)
        if not state and re.fullmatch(r"[\w.-]+", session_id, re.ASCII):
            # On every reply, because older NeMo Gym agents keep only the last one's cookies.
            call.reply_headers.append((b"set-cookie", f"{self._cookie_name}={session_id}; Path=/; HttpOnly".encode()))
        session = self.sessions.open.get(session_id)
        if session is None and not fresh and (cookie or state == "open"):
            raise state_lost("this rollout's session is gone: the server restarted, or its lease ran out")
        return session_id, session

    def _session_cookie(self, call: Call) -> str | None:
        match = self._cookie.search(call.headers.get("cookie", ""))
        return match[1] if match else None

    def _used_tools(self, response: Response) -> bool:
        return any(item.name in self.tools for item in response.tool_calls)


def _tool_result(result: Any) -> str | bytes:
    if isinstance(result, str):
        return result
    plain = _plain(result)
    data = dumps(plain)
    # orjson writes infinity and NaN as null.
    if b"null" in data and any(
        isinstance(value, float) and not math.isfinite(value) for _, value in leaves({"": plain})
    ):
        return json.dumps(plain, separators=(",", ":"), ensure_ascii=False)
    return data


def _verdict_fields(result: Any) -> Json:
    try:
        verdict = result if isinstance(result, Verdict) else Verdict.model_validate({"reward": _number(result)})
    except ValidationError as error:
        raise TypeError(f"it must return a Verdict or a finite number: {describe_invalid(error)}") from None
    fields = dict(verdict)
    if taken := fields.keys() & _NOT_FOR_VERDICTS:
        raise TypeError(f"a Verdict can't have a field named '{min(taken)}'")
    return {name: _plain(value) for name, value in fields.items()}


def _number(result: Any) -> Any:
    return None if isinstance(result, str | bytes) else result


def _plain(value: Any) -> Any:
    """JSON values for models, dataclasses, dates and arrays. Text is left alone, lone surrogates included."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, dict):
        return {str(key): _plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    if isinstance(value, BaseModel):
        return _plain(value.model_dump())
    return _plain(value.tolist()) if hasattr(value, "tolist") else to_jsonable_python(value)
