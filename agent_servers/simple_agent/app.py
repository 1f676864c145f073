"""The tool loop: ask the model, run the tools that it calls, and ask again until it stops calling."""

import re
from typing import ClassVar

from agent_servers.resources import Session
from agent_servers.server import Agent, AgentConfig
from agent_servers.transcript import Transcript
from ng_core.config.schema import Count
from ng_core.errors import MeshError
from ng_core.jsontext import Json, dumps, loads_within
from ng_core.rollout import Rollout
from ng_core.wire import RESERVED_TOOL_NAMES


class SimpleAgentConfig(AgentConfig):
    aliases: ClassVar[dict[str, str]] = {"max_turns": "max_steps"}

    # Model calls in one episode. NeMo Gym's null, for no limit, is accepted.
    max_steps: Count | None = 50


class SimpleAgent(Agent):
    config: SimpleAgentConfig

    async def play(self, transcript: Transcript, rollout: Rollout, session: Session | None) -> str:
        steps = 0
        while steps != self.config.max_steps:
            steps += 1
            try:
                reply = await self.ask_model(transcript.next_request(), rollout)
            except MeshError as error:
                # A prompt that never fitted says nothing about the model, so that one stays a failure.
                if error.type == "context_length_exceeded" and transcript.started:
                    return "context_length"
                raise
            calls = transcript.add_turn(reply)
            if reply.get("status") == "incomplete":
                return (reply.get("incomplete_details") or {}).get("reason") or "max_output_tokens"
            if not calls or session is None:
                return "completed"
            for call in calls:
                transcript.add_result(call, await self._run_tool(call, transcript.params, session))
        return "max_steps"

    async def _run_tool(self, call: Json, params: Json, session: Session) -> str:
        """The model's own mistakes go back to it as the tool's result."""
        name = call["name"]
        callable_tools = [tool["name"] for tool in params.get("tools", ()) if _is_callable(tool)]
        if name not in callable_tools:
            return _mistake(f"unknown tool '{name}'; the tools are: {', '.join(callable_tools) or 'none'}")
        try:
            # The first call wraps the arguments in one more level.
            text = call["arguments"].strip().encode(errors="surrogatepass") or b"{}"
            arguments = loads_within(text, self.context.max_nesting - 1)
        except ValueError as error:
            return _mistake(f"the arguments are not valid JSON: {error}")
        if not isinstance(arguments, dict):
            return _mistake("the arguments must be a JSON object")
        return await session.call_tool(name, arguments)


def _is_callable(tool: Json) -> bool:
    """A tool's name becomes a URL path, so it must be one plain segment and none of the server's own routes."""
    return (
        tool["type"] == "function"
        and tool["name"] not in RESERVED_TOOL_NAMES
        and re.fullmatch(r"\w[\w.-]*", tool["name"], re.ASCII) is not None
    )


def _mistake(message: str) -> str:
    return dumps({"error": message}).decode()
