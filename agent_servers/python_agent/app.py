"""One function of the user's as an agent: it gets the task, an OpenAI base URL and, if it asks, the mesh."""

import copy
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import partial, update_wrapper
from typing import Any

from pydantic import Field

from agent_servers.clients.model import ModelClient
from agent_servers.clients.toolset import ToolServers
from agent_servers.delegating import DelegatingAgent, DelegatingConfig
from agent_servers.other_models import watched_urls
from agent_servers.python_agent.environment import EnvironmentSession
from agent_servers.python_agent.handle import MeshHandle
from agent_servers.result import Result
from agent_servers.server import RunMode
from agent_servers.tool_loop import LoopLimits
from agent_servers.user_code import call_user
from ng_core.config.implementations import load_function
from ng_core.config.schema import CodeName, Count, ModelRef
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError
from ng_core.protocol.responses import without_nulls
from ng_core.protocol.rollout import Rollout


class PythonAgentConfig(DelegatingConfig):
    """One function of yours plays the episode, with any OpenAI or Anthropic client."""

    function: CodeName = Field(
        description="Your function, as `file.py:name`. It gets the row, the model's base URL and, if it has such a "
        "parameter, `mesh`. It returns an answer, a reward or a dict of them."
    )
    other_models: list[ModelRef] = Field(
        default_factory=list,
        description="The model servers that `mesh.base_url` leads to, beside the policy. Their tokens are never "
        "trained on.",
    )
    max_tool_output: Count | None = Field(
        default=50_000,
        description="The most characters that `mesh.call_tool` returns. A longer result loses its middle, and says so. "
        "Null means no limit.",
    )


class PythonAgent(DelegatingAgent):
    config: PythonAgentConfig

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._function = load_function(self.config.function)
        self._takes_mesh = "mesh" in list(inspect.signature(self._function).parameters)[2:]
        if self.config.other_models and not self._takes_mesh:
            raise UsageError(f"other_models are reached through `mesh`; add that parameter to {self.config.function}")
        async with super().lifespan():
            self._servers = ToolServers([self.resources] if self.resources else [])
            yield

    async def delegate(self, row: Json, model: ModelClient, mode: RunMode) -> Any:
        return await self._call(self._function, row, model)

    async def roll_out(self, row: Json, rollout: Rollout, model: ModelClient, mode: RunMode) -> Result:
        if not self._takes_mesh:
            return await super().roll_out(row, rollout, model, mode)
        await self.refuse_conversations()
        with await self._servers.open(row, rollout) as toolset:
            environment = None
            if self.resources:
                params = (await toolset.begin(without_nulls(row["responses_create_params"]))).params
                limits = LoopLimits(None, self.context.max_nesting, self.config.max_tool_output)
                environment = EnvironmentSession(toolset, params, row, rollout, model, limits)
            play = partial(self._play_with_mesh, row, rollout, model, environment)
            score = environment.score if environment else partial(self.score, row, rollout)
            return await self.result_of(play, score, row, model, mode)

    async def _play_with_mesh(
        self, row: Json, rollout: Rollout, model: ModelClient, environment: EnvironmentSession | None
    ) -> Any:
        others = {server.name: server.name for server in self.config.other_models}
        async with watched_urls(self.mesh, others, rollout) as urls:
            if policy := self.config.model_server:
                urls.setdefault(policy.name, await model.base_url())
            handle = MeshHandle(urls, environment)
            function = update_wrapper(partial(self._function, mesh=handle), self._function)
            try:
                with closing(handle):
                    outcome = await self._call(function, row, model)
            except MeshError as error:
                # The call that failed is the cause, and the function's own exception only follows from it.
                if handle.failure and error.type != ErrorType.TIMEOUT:
                    raise handle.failure from error.__cause__
                raise
            if handle.failure:
                raise handle.failure
            return outcome

    async def _call(self, function: Callable[..., Any], row: Json, model: ModelClient) -> Any:
        url = await model.base_url()
        return await call_user(function, copy.deepcopy(row), url, timeout=self.config.timeout, model=model)
