"""The `mesh` that a user's function is given. It is called from that function's threads."""

import asyncio
import copy
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from agent_servers.python_agent.environment import EnvironmentSession
from ng_core.jsontext import Json, as_text
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, did_you_mean
from ng_core.protocol.picture_parts import ToolOutput

Result = TypeVar("Result")


class MeshHandle:
    def __init__(self, urls: dict[str, str], environment: EnvironmentSession | None) -> None:
        self._urls = urls
        self._environment = environment
        self._loop = asyncio.get_running_loop()
        self._running: set[asyncio.Task[Any]] = set()
        self._is_over = False
        # The first call that failed. It fails the rollout, whatever the function makes of the exception.
        self.failure: MeshError | None = None

    def base_url(self, key: str) -> str:
        """The OpenAI base URL of the policy, or of one of the agent's `other_models`."""
        if key not in self._urls:
            raise self._misuse(f"'{key}' is not among the agent's other_models{did_you_mean(key, self._urls)}")
        return self._urls[key]

    @property
    def tools(self) -> list[Json]:
        """The environment's tools, as the Responses API takes them."""
        return copy.deepcopy(self._environment.tools) if self._environment else []

    @property
    def chat_tools(self) -> list[Json]:
        """The same, as Chat Completions takes them."""
        return [{"type": tool.pop("type"), "function": tool} for tool in self.tools]

    def call_tool(self, name: str, arguments: Json | str = "{}") -> ToolOutput:
        """The result as text, or as a list of parts if it has pictures.

        A mistake in the name or the arguments is a result too, for the model to read.
        """
        text = as_text(arguments)
        return self._run(lambda environment: environment.call_tool(name, text))

    def verify(self, answer: str = "") -> Json:
        """The `reward` and the verifier's other fields, if the episode ended with this answer."""
        if not isinstance(answer, str):
            raise self._misuse(f"the answer must be text, not {type(answer).__name__}")
        return self._run(lambda environment: environment.verify(answer))

    def close(self) -> None:
        """A function that has timed out may still be running."""
        self._is_over = True
        for task in self._running:
            task.cancel()
            self.failure = self.failure or MeshError(ErrorType.AGENT_ERROR, "the function left a call unfinished")

    def _misuse(self, message: str) -> MeshError:
        error = MeshError(ErrorType.AGENT_ERROR, message)
        self.failure = self.failure or error
        return error

    def _run(self, work: Callable[[EnvironmentSession], Coroutine[Any, Any, Result]]) -> Result:
        if not (environment := self._environment):
            raise self._misuse("this agent has no resources_server")

        async def watched() -> Result:
            task = asyncio.current_task()
            if self._is_over or not task:
                raise RuntimeError("the rollout is over")
            self._running.add(task)
            try:
                return await work(environment)
            except MeshError as error:
                self.failure = self.failure or error
                raise
            finally:
                self._running.discard(task)

        return asyncio.run_coroutine_threadsafe(watched(), self._loop).result()
