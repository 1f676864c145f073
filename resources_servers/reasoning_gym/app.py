"""Generates the tasks of reasoning-gym, and scores the reply's last `<answer>` with the task's scorer."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing

from ng_core import Environment, Response, Verdict
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from resources_servers.reasoning_gym.answers import final_answer
from resources_servers.reasoning_gym.config import ReasoningGymConfig, Task
from resources_servers.reasoning_gym.generate import generate_rows
from resources_servers.reasoning_gym.pool import WorkerPool

_MAX_SHOWN = 10_000


class ReasoningGym(Environment[Task]):
    stateless = True

    config: ReasoningGymConfig
    shared: WorkerPool

    @classmethod
    def generate_tasks(cls, config: ReasoningGymConfig, split: str) -> Iterator[Json]:
        with closing(WorkerPool(config)) as pool:
            yield from generate_rows(pool, config, split)

    @classmethod
    @asynccontextmanager
    async def lifespan(cls, config: ReasoningGymConfig) -> AsyncIterator[WorkerPool]:
        with closing(WorkerPool(config)) as pool:
            for source in config.sources():
                await asyncio.to_thread(pool.check_options, source.task, source.options)
            yield pool

    def verify(self, response: Response) -> Verdict:
        row = self.task
        answer = final_answer(response.final_text, is_cut=response.is_cut)
        scored = self.shared.score(row.task, row.options, row.seed, row.index, answer)
        if scored.question != row.question:
            message = f"{row.task} (seed {row.seed}, index {row.index}) generates another question than the row has"
            raise MeshError(ErrorType.TASK_CHANGED, message)
        is_correct = scored.score == 1
        return Verdict(
            reward=scored.score if self.config.partial_credit else float(is_correct),
            is_correct=is_correct,
            extracted_answer=answer and answer[:_MAX_SHOWN],
            reference_answer=scored.reference,
            mistake="there is no answer in <answer> tags or a box" if answer is None else scored.mistake,
        )
