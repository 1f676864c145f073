"""One rollout's session with its environment, for a function that calls the tools and the verifier itself."""

import asyncio
import itertools
from contextlib import suppress
from typing import Any

from agent_servers.clients.model import ModelClient
from agent_servers.clients.toolset import Toolset
from agent_servers.delegating import response_ending_with
from agent_servers.tool_loop import LoopLimits, result_of_call
from ng_core.jsontext import Json, loads
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.picture_parts import ToolOutput
from ng_core.protocol.responses import ENDED_BY_ENVIRONMENT
from ng_core.protocol.rollout import Rollout

_CLOSED = "mesh.verify has scored and closed this rollout's session; return its reward"


class EnvironmentSession:
    def __init__(
        self, toolset: Toolset, params: Json, row: Json, rollout: Rollout, model: ModelClient, limits: LoopLimits
    ) -> None:
        """`params` is the row's request with the tools of this rollout."""
        self.tools: list[Json] = [tool for tool in params.get("tools", ()) if tool["type"] == "function"]
        self._toolset = toolset
        self._row = row
        self._rollout = rollout
        self._model = model
        self._limits = limits
        self._results: list[tuple[Json, ToolOutput]] = []
        self._trial_numbers = itertools.count()
        # The environment takes one call at a time, and the first opens the session.
        self._turn = asyncio.Lock()

    async def call_tool(self, name: str, arguments: str) -> ToolOutput:
        async with self._turn:
            self._refuse_if_closed()
            self._rollout.turn = await self._model.count_replies()
            call = {"name": name, "arguments": arguments}
            result = await result_of_call(call, {"tools": self.tools}, self._toolset, self._limits)
            self._results.append((call, result))
            return result

    async def verify(self, answer: str) -> Json:
        """What tools have done to an environment is in its session alone, and scoring closes that."""
        async with self._turn:
            self._refuse_if_closed()
            session = self._toolset.sessions[0]
            replies = await self._model.replies_so_far()
            self._rollout.turn = len(replies)
            response, _ = response_ending_with(answer, self._row, replies)
            played = {"response": self._with_results(response, replies)}
            if self._results and session.opened and not session.listing.stateless:
                verdict = await session.score(played, may_redo=False)
            else:
                trial = Rollout(f"{self._rollout.id}.verify{next(self._trial_numbers)}", self._rollout.seed)
                trial.turn = len(replies)
                verdict = await session.resources.score(self._row, trial, played, may_redo=False)
            return {name: value for name, value in verdict.items() if name != "response"}

    async def score(self, played: Json, *, may_redo: bool) -> Json:
        self._refuse_if_closed()
        replies = self._model.trace.replies if self._model.trace else []
        self._rollout.turn = len(replies)
        played = played | {"response": self._with_results(played["response"], replies)}
        return await self._toolset.sessions[0].score(played, may_redo=may_redo)

    def _refuse_if_closed(self) -> None:
        if self._toolset.sessions[0].verified:
            raise MeshError(ErrorType.AGENT_ERROR, _CLOSED)

    def _with_results(self, response: Json, replies: list[Json]) -> Json:
        """Each reply is followed by the results of those of its calls that the function has passed on."""
        unused = list(self._results)
        output: list[Json] = []
        items = iter(response["output"])
        for reply in replies:
            output += itertools.islice(items, len(reply["output"]))
            for item in (item for item in reply["output"] if item.get("type") == "function_call"):
                if found := next((pair for pair in unused if _is_same_call(pair[0], item)), None):
                    unused.remove(found)
                    output.append({"type": "function_call_output", "call_id": item["call_id"], "output": found[1]})
        output += items
        return response | {"output": output} | ({ENDED_BY_ENVIRONMENT: True} if self._toolset.has_ended else {})


def _is_same_call(one: Json, other: Json) -> bool:
    return bool(one["name"] == other["name"] and _parsed(one["arguments"]) == _parsed(other["arguments"]))


def _parsed(arguments: str) -> Any:
    with suppress(ValueError):
        return loads(arguments or "{}")
    return arguments
