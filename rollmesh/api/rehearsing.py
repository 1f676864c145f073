"""`rollmesh.rehearse`: one rollout with scripted replies, through the real loop and hosting, in this process."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from agent_servers.clients.model import ModelClient
from agent_servers.clients.toolset import among_chosen
from agent_servers.tool_agent import ToolAgentConfig
from agent_servers.tool_loop import LoopLimits, play
from agent_servers.transcript import Transcript
from models_servers.mock_model.app import Reply
from ng_core.client.directory import directory
from ng_core.config.settings import Settings
from ng_core.environment import Environment, EnvironmentConfig, Verdict
from ng_core.jsontext import Json, as_text, dumps, loads
from ng_core.protocol.conversation import EnvironmentTurn
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, describe_invalid, did_you_mean
from ng_core.protocol.picture_parts import ToolOutput
from ng_core.protocol.responses import Response, text_of, without_nulls
from ng_core.scrubbing import Scrubber
from ng_core.server.base import Context
from resources_servers.hosting.sessions import Session
from resources_servers.server import EnvironmentServer
from rollmesh.api.arguments import ENVIRONMENT
from rollmesh.api.loop_thread import LoopThread
from rollmesh.api.pickling import checked_environment
from rollmesh.api.tasks import Task, row_of

EnvironmentT = TypeVar("EnvironmentT", bound=Environment[Any])
_SESSION = "rehearsal.0"
_AGENT_FIELDS = ToolAgentConfig.model_fields
# Somebody may be sitting at a breakpoint.
_DAY = 24 * 3600
_PATIENT = {"timeout": _DAY, "session_lease": _DAY}


@dataclass(frozen=True)
class Rehearsal(Generic[EnvironmentT]):
    """A rehearsed rollout, with the environment's instance as the rollout left it."""

    verdict: Verdict
    response: Response
    termination: str
    environment: EnvironmentT

    @property
    def reward(self) -> float:
        return self.verdict.reward


def rehearse(
    environment: type[EnvironmentT],
    *,
    task: Task,
    replies: Sequence[str | Mapping[str, Any]],
    config: Mapping[str, Any] | None = None,
    max_steps: int = _AGENT_FIELDS["max_steps"].default,
) -> Rehearsal[EnvironmentT]:
    """Play one rollout in this process, where breakpoints work. A failed rollout raises MeshError.

    Args:
        environment: A subclass of `ng_core.Environment`.
        task: One row. It needs no prompt.
        replies: The model's turns, each text or `{"tool_calls": [{"name": ..., "arguments": {...}}]}`.
        config: The fields of the environment's config.
        max_steps: The most turns that the model gets.
    """
    checked_environment(environment)
    if max_steps < 1:
        raise UsageError("max_steps must be at least 1")
    settings = Settings()
    row = row_of(task, settings, settings.max_nesting)
    model = _ScriptedModel(_checked_replies(replies))
    try:
        valid_config = environment.config_type().model_validate(_PATIENT | dict(config or {}))
    except ValidationError as error:
        raise UsageError(f"config: {describe_invalid(error)}") from None
    with tempfile.TemporaryDirectory() as scratch, LoopThread() as thread:
        context = _Alone(ENVIRONMENT, Scrubber(), directory(settings), settings.max_nesting, Path(scratch, "state"))
        server = EnvironmentServer(environment, cast(EnvironmentConfig, valid_config), context)
        return thread.run(lambda _: _roll_out(server, row, model, max_steps))


async def _roll_out(server: EnvironmentServer, row: Json, model: ModelClient, max_steps: int) -> Rehearsal[Any]:
    async with server.lifespan():
        session, opening = await server.conversations.open(_SESSION, row)
        transcript = Transcript(_with_tools(without_nulls(row["responses_create_params"]), server, opening.tools))
        transcript.add_opening(opening)
        limits = LoopLimits(max_steps, server.context.max_nesting, _AGENT_FIELDS["max_tool_output"].default)
        termination = await play(transcript, model, _Hosted(server, session), limits)
        response = Response.model_validate(transcript.response())
        fields = await server.score(session, response)
    return Rehearsal(Verdict.model_validate(loads(dumps(fields))), response, termination, session.environment)


def _with_tools(request: Json, server: EnvironmentServer, chosen: list[Json] | None) -> Json:
    """A row's own tools replace the environment's, and must be among them."""
    listed = [tool.declaration() for tool in server.tools.values()]
    offered = listed if chosen is None else chosen
    known = {tool["name"] for tool in listed + offered}
    own = request.get("tools", [])
    for name in (tool["name"] for tool in own if tool["type"] == "function" and tool["name"] not in known):
        raise UsageError(f"there is no tool '{name}' as the task declares{did_you_mean(name, known)}")
    return request | {"tools": among_chosen(own, listed, offered) if own else offered}


@dataclass(frozen=True)
class _Hosted:
    """The environment answers the model directly, with no server between them."""

    server: EnvironmentServer
    session: Session

    @property
    def has_ended(self) -> bool:
        return self.session.episode.ended

    def count_turn(self) -> None:
        self.session.episode.turn += 1

    async def call_tool(self, name: str, arguments: Json) -> ToolOutput:
        result = await self.server.run_tool(self.session, name, arguments)
        return result.decode(errors="surrogatepass") if isinstance(result, bytes) else result

    async def user_turn(self, transcript: Transcript) -> EnvironmentTurn | None:
        if not self.server.sessions.hooks.answers:
            return None
        return await self.server.conversations.answer(self.session, Response.model_validate(transcript.response()))


def _checked_replies(replies: object) -> list[Reply]:
    try:
        return TypeAdapter(list[Reply]).validate_python(replies)
    except ValidationError as error:
        raise UsageError(f"replies: {describe_invalid(error)}") from None


class _Alone(Context):
    def connect(self) -> NoReturn:
        raise UsageError("a rehearsal has no other servers, such as a judge or a sandbox; use rollmesh.start")


class _ScriptedModel(ModelClient):
    """It gives each reply once, in order. A reply is written as for `mock_model`."""

    def __init__(self, replies: list[Reply]) -> None:
        self._replies = replies
        self._turn = 0

    async def ask(self, request: Json) -> Json:
        if self._turn == len(self._replies):
            fix = "the last reply must call no tool, and the environment must not answer it"
            raise UsageError(f"the model is asked for reply {self._turn + 1}; {fix}")
        reply = self._replies[self._turn]
        self._turn += 1
        if reply.error:
            raise MeshError(ErrorType(reply.error), f"scripted error: {reply.error}", status=400, retryable=False)
        text = _last_text(request["input"]) if reply.echo else reply.text
        output: list[Json] = []
        if text or not reply.tool_calls:
            output.append({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]})
        for index, call in enumerate(reply.tool_calls):
            called = {"name": call.name, "arguments": as_text(call.arguments)}
            output.append({"type": "function_call", "call_id": f"call_{self._turn}_{index}", **called})
        return {"id": f"reply_{self._turn}", "status": "completed", "output": output}


def _last_text(items: list[Json]) -> str:
    return text_of(items[-1].get("content") or items[-1].get("output")) if items else ""
