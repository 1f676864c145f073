"""Episodes from agents, over HTTP. A failed rollout is counted and saved, and never has a reward."""

import asyncio
import hashlib
import itertools
import logging
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import urlencode

from pydantic import ValidationError

from ng_core.background import together
from ng_core.client.runner import Runner
from ng_core.jsontext import Json
from ng_core.logs import ThrottledLog
from ng_core.protocol.episode import Episode
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, RunError, UsageError, describe_invalid
from ng_core.protocol.failure import progress_of
from ng_core.protocol.responses import without_nulls
from ng_core.protocol.rows import keep_aside
from trainer_server.data.batching import sampling_problem, versions_in
from trainer_server.data.bulk import fetch_bulk
from trainer_server.data.config import DataConfig
from trainer_server.data.sources import TaskSource
from trainer_server.data.teachers import Teachers
from trainer_server.weight_sync.sync import WeightSync

# Beyond this, the square of a gradient's norm may not fit float32.
_MAX_REWARD = 1e15
CUT_ENDINGS = ("max_output_tokens", "context_length")


@dataclass
class Outcome:
    """The rollouts of one task. `rows` are as the collector would write them, with `episode` in training."""

    # None for a user's report, and for supervised data, which has episodes but no rows.
    source: TaskSource | None
    rows: list[Json] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    errors: list[MeshError] = field(default_factory=list)
    # Rollouts whose first prompt was over a limit. They are neither scored nor failed.
    too_long: int = 0
    # The source's agent, or the one that it has handed the task to.
    agent: str = ""
    # How many tasks had been drawn from its source before it. None for a validation task.
    draw: int | None = None


class Rollouts:
    def __init__(
        self,
        config: DataConfig,
        runner: Runner,
        sync: WeightSync,
        teachers: Teachers,
        on_failure: Callable[[Json], None],
    ) -> None:
        self._config = config
        self._runner = runner
        self._sync = sync
        self._teachers = teachers
        self._on_failure = on_failure
        self._slots = asyncio.Semaphore(config.num_samples_in_parallel)
        self._log = ThrottledLog(logging.getLogger(__name__))

    async def of_task(self, source: TaskSource, task: int, count: int, draw: int | None) -> Outcome:
        """`count` rollouts of a training task, or without a `draw` of a validation task, which needs no tokens."""
        training = draw is not None
        row = source.row(task, training=training)
        if training and self._config.embodied and row.get("seed") is None:
            # A group's rollouts begin alike, and never from a seed below 2**30, which leaves those to validation.
            row["seed"] = random.Random(f"{self._config.seed} {source.name} {draw}").randrange(2**30, 2**31)
        outcome = Outcome(source, agent=source.agent_for(row), draw=draw)

        async def one(index: int) -> None:
            place = {"source": source.name, "_ng_task_index": task, "_ng_rollout_index": index}
            seed = hashlib.sha256(repr((self._config.seed, draw, place)).encode()).digest()
            try:
                async with self._slots:
                    scored, episode = await self._run(source, row, int.from_bytes(seed[:7]), training)
                    if episode and source.config.teacher:
                        await self._teachers.score(episode, source.config.teacher.name)
                _refuse_huge_rewards(scored, episode, f"task {task} of {source.name}", source.agent)
            except MeshError as error:
                self.note_failure(error, outcome, place | {"validation": not training, "draw": draw})
            else:
                agent = {"agent_ref": source.config.agent.model_dump() | {"name": outcome.agent}}
                if "source" in scored:  # Many datasets have such a column, and a verifier may read it.
                    keep_aside(scored, "source")
                results[index] = (scored | agent | place, episode)

        results: dict[int, tuple[Json, Episode | None]] = {}
        await together(map(one, range(count)))
        for _, (scored, episode) in sorted(results.items()):
            outcome.rows.append(scored)
            if episode:
                outcome.episodes.append(episode)
        return outcome

    async def _run(self, source: TaskSource, row: Json, seed: int, training: bool) -> tuple[Json, Episode | None]:
        limits = without_nulls(source.config.model_dump(include={"max_prompt_tokens", "max_sequence_tokens"}))
        if not training:
            return await self._runner.run(source.agent, row, seed=seed, query=urlencode(limits)), None
        query = urlencode(limits | {"episode": "true"} | ({"bulk": "true"} if self._config.embodied else {}))
        for _ in range(2):
            version = self._sync.version
            scored, episode = await self._whole_episode(source, row, seed, query)
            if all(found >= version for found in versions_in(episode)):
                return scored, episode
            # The model server has been replaced by a new one, which began from the model's first weights.
            await self._sync.repair()
        message = f"it was not sampled from the weights that were pushed to '{self._config.model_server.name}'"
        raise MeshError(ErrorType.STALE_WEIGHTS, message, server=source.agent)

    async def _whole_episode(self, source: TaskSource, row: Json, seed: int, query: str) -> tuple[Json, Episode]:
        """An agent that dies between its reply and the fetching of the bulk costs another attempt."""
        for attempt in itertools.count(1):
            scored = await self._runner.run(source.agent, row, seed=seed, query=query)
            episode = self._episode_in(scored, source)
            try:
                await fetch_bulk(self._runner.mesh, source.agent_for(row), episode)
            except MeshError as error:
                if not error.retryable or attempt >= self._runner.max_attempts:
                    raise
            else:
                return scored, episode
        raise AssertionError("unreachable")

    def _episode_in(self, scored: Json, source: TaskSource) -> Episode:
        try:
            episode = Episode.model_validate(scored.get("episode"))
        except ValidationError as error:
            message = f"/run?episode=true gave no usable episode: {describe_invalid(error)}"
            raise MeshError(ErrorType.BAD_REPLY, message, server=source.agent) from None
        if problem := sampling_problem(episode, self._config):
            raise UsageError(f"'{source.agent}' can't be trained with: {problem}")
        for trajectory in episode.trajectories:
            trajectory.is_cut = scored.get("termination") in CUT_ENDINGS
        return episode

    def note_failure(self, error: MeshError, outcome: Outcome, place: Json) -> None:
        if error.ends_the_run:
            raise RunError(str(error))
        if error.type == ErrorType.CONTEXT_LENGTH_EXCEEDED:
            outcome.too_long += 1
            self._log.warning(error.type, f"a task of {place['source']} is left out: {error.message}")
            return
        # A copy, without the response and the traceback, which holds the row.
        outcome.errors.append(MeshError(error.type, error.message, server=error.server))
        self._on_failure(place | {"error": error.to_json(), "response": progress_of(error).response})
        self._log.warning(f"{error.server} {error.type}", f"a rollout failed: {error}")


def _refuse_huge_rewards(scored: Json, episode: Episode | None, task: str, agent: str) -> None:
    rewards = [scored["reward"]]
    for trajectory in episode.trajectories if episode else ():
        rewards += [trajectory.reward, *(trajectory.turn_rewards or ())]
    if abs(largest := max(rewards, key=abs)) > _MAX_REWARD:
        message = f"the reward {largest:g} for {task} is too large to learn from; the limit is {_MAX_REWARD:g}"
        raise MeshError(ErrorType.BAD_REPLY, message, server=agent)
