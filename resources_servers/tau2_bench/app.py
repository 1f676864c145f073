"""Plays tau2-bench with its own orchestrator, user and evaluator. The user and the judge are models of the mesh."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict

from ng_core import Environment, ModelRef, Response, Verdict
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from resources_servers.tau2_bench import library
from resources_servers.tau2_bench.config import Tau2Config
from resources_servers.tau2_bench.messages import last_reply, unusable_user


class Task(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    task_id: str
    # Several domains use the same ids.
    tau2_domain: str | None = None


@dataclass(frozen=True)
class Shared:
    tasks: dict[str, Any]
    loop: asyncio.AbstractEventLoop


class Tau2Bench(Environment[Task]):
    """tau2 blocks, so these methods are `def`, and run in the rollout's own thread."""

    config: Tau2Config
    shared: Shared

    @classmethod
    def generate_tasks(cls, config: Tau2Config, split: str) -> Iterator[Json]:
        for task_id in library.task_ids(config, split):
            yield {"tau2_domain": config.tau2_domain, "task_id": task_id}

    @classmethod
    @asynccontextmanager
    async def lifespan(cls, config: Tau2Config) -> AsyncIterator[Shared]:
        tasks = library.tasks_of(config.tau2_domain, None)
        try:
            library.load_registry().get_env_constructor(config.tau2_domain)()
        except OSError as error:
            raise library.missing_data(config.tau2_domain, error) from None
        yield Shared(tasks, asyncio.get_running_loop())

    def setup(self) -> None:
        from resources_servers.tau2_bench.simulation import Simulation

        self._simulation = Simulation(self.config, self._tau2_task(), self._ask_and_wait)

    def tools_for_rollout(self) -> list[Json]:
        return self._simulation.tools

    def opening_turn(self) -> list[Json]:
        request = self._simulation.hear_user()
        if self._simulation.is_done:
            raise unusable_user("the conversation was over before the model's first turn")
        return [{"role": "system", "content": self._simulation.system_prompt}, {"role": "user", "content": request}]

    def call_tool(self, name: str, arguments: Json) -> str:
        result = self._simulation.execute(name, arguments)
        if self._simulation.has_too_many_errors:
            self.end_episode()
        return result

    def user_turn(self, response: Response) -> str | None:
        simulation = self._simulation
        simulation.record_calls(response.output)
        if simulation.is_done:
            return None
        simulation.say(last_reply(response.output))
        if simulation.is_done:
            return None
        answer = simulation.hear_user()
        if simulation.is_done:
            self.end_episode()
        return answer

    def verify(self, response: Response) -> Verdict:
        simulation = self._simulation
        simulation.record_calls(response.output)
        if not simulation.is_done:
            if not response.is_cut:
                raise MeshError(ErrorType.AGENT_ERROR, "the agent has not passed the model's last reply to the user")
            simulation.stop()
        return Verdict(**simulation.score())

    def _tau2_task(self) -> Any:
        domain = self.config.tau2_domain
        task = self.shared.tasks.get(self.task.task_id)
        if self.task.tau2_domain not in (None, domain):
            raise MeshError(ErrorType.INVALID_TASK, f"the row is for {self.task.tau2_domain}, and this is {domain}")
        if task is None:
            raise MeshError(ErrorType.INVALID_TASK, f"{domain} has no task '{self.task.task_id}'")
        if library.starts_midway(task):
            raise MeshError(ErrorType.INVALID_TASK, f"the task '{task.id}' starts in the middle of a conversation")
        return task.model_copy(deep=True)

    def _ask_and_wait(self, model: ModelRef, request: Json) -> Response:
        asking = asyncio.wait_for(self.ask_model(model, request), self.config.timeout)
        return asyncio.run_coroutine_threadsafe(asking, self.shared.loop).result()
