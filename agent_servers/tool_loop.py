"""The one conversation loop: ask the model, let its tools or the environment answer, and ask again."""

import re
from dataclasses import dataclass
from typing import Protocol

from agent_servers.clients.model import ModelClient
from agent_servers.transcript import Transcript
from ng_core.jsontext import Json, dumps, loads_within
from ng_core.protocol.conversation import EPISODE_HAS_ENDED, EnvironmentTurn
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.picture_parts import ToolOutput
from ng_core.protocol.sessions import RESERVED_TOOL_NAMES


class Counterpart(Protocol):
    """What answers the model in one rollout."""

    @property
    def has_ended(self) -> bool:
        """Whether a tool has ended the episode."""

    def count_turn(self) -> None:
        """The model has given another reply."""

    async def call_tool(self, name: str, arguments: Json) -> ToolOutput: ...

    async def user_turn(self, transcript: Transcript) -> EnvironmentTurn | None:
        """None if the environment does not answer."""


@dataclass(frozen=True)
class LoopLimits:
    max_steps: int | None
    max_nesting: int
    # In characters.
    max_tool_output: int | None = None


async def play(transcript: Transcript, model: ModelClient, counterpart: Counterpart | None, limits: LoopLimits) -> str:
    """Run one episode into `transcript`, and return why it ended. Without a counterpart, the first reply ends it."""
    steps = 0
    while steps != limits.max_steps:
        steps += 1
        try:
            reply = await model.ask(transcript.next_request())
        except MeshError as error:
            # A prompt that never fitted says nothing about the model, so that one stays a failure.
            if error.type == ErrorType.CONTEXT_LENGTH_EXCEEDED and transcript.started:
                return "context_length"
            raise
        calls = transcript.add_turn(reply)
        if counterpart:
            counterpart.count_turn()
        if transcript.cut_short:
            return transcript.cut_short
        if counterpart is None or not await _answer(transcript, calls, counterpart, limits):
            return "completed"
    return "max_steps"


async def _answer(transcript: Transcript, calls: list[Json], counterpart: Counterpart, limits: LoopLimits) -> bool:
    """Return whether it is the model's turn again."""
    if not calls:
        turn = await counterpart.user_turn(transcript)
        if turn:
            transcript.add_environment_turn(turn)
        return turn is not None and not turn.ended
    for call in calls:
        transcript.add_result(call, await result_of_call(call, transcript.params, counterpart, limits))
    if counterpart.has_ended:
        transcript.note_ending()
    return not counterpart.has_ended


async def result_of_call(call: Json, params: Json, counterpart: Counterpart, limits: LoopLimits) -> ToolOutput:
    """What the model is told. `params` has the tools that it may call."""
    result = await _run_tool(call, params, counterpart, limits.max_nesting)
    limit = limits.max_tool_output
    if isinstance(result, str):
        return _cut(result, limit)
    return [part | {"text": _cut(part["text"], limit)} if "text" in part else part for part in result]


async def _run_tool(call: Json, params: Json, counterpart: Counterpart, max_nesting: int) -> ToolOutput:
    """The model's own mistakes go back to it as the tool's result."""
    if counterpart.has_ended:
        return _mistake(EPISODE_HAS_ENDED)
    name = call["name"]
    callable_tools = [tool["name"] for tool in params.get("tools", ()) if _is_callable(tool)]
    if name not in callable_tools:
        return _mistake(f"unknown tool '{name}'; the tools are: {', '.join(callable_tools) or 'none'}")
    try:
        # The first call wraps the arguments in one more level.
        arguments = loads_within(call["arguments"].strip().encode(errors="surrogatepass") or b"{}", max_nesting - 1)
    except ValueError as error:
        return _mistake(f"the arguments are not valid JSON: {error}")
    if not isinstance(arguments, dict):
        return _mistake("the arguments must be a JSON object")
    return await counterpart.call_tool(name, arguments)


def _cut(result: str, limit: int | None) -> str:
    """Both ends stay, because a table's header stands first and a program's error last."""
    if limit is None or len(result) <= limit:
        return result
    head = (limit + 1) // 2
    tail = result[len(result) - (limit - head) :]
    return f"{result[:head]}\n[... output cut: {len(result) - limit} of {len(result)} characters left out ...]\n{tail}"


def _is_callable(tool: Json) -> bool:
    """A tool's name becomes a URL path, so it must be one plain segment and none of the server's own routes."""
    return (
        tool["type"] == "function"
        and tool["name"] not in RESERVED_TOOL_NAMES
        and re.fullmatch(r"\w[\w.-]*", tool["name"], re.ASCII) is not None
    )


def _mistake(message: str) -> str:
    return dumps({"error": message}).decode()
