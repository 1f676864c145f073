"""The groups that are being sampled or wait for a step. Staleness is bounded here, when a group is admitted."""

import asyncio
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial

from ng_core.busy_clock import BusyClock
from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError, RunError, UsageError
from trainer_server.data.batching import all_equal
from trainer_server.data.bulk import drop_bulk
from trainer_server.data.config import DataConfig
from trainer_server.data.flat_tasks import FlatTasks
from trainer_server.data.mixer import GroupId, SourceMixer
from trainer_server.data.rollouts import Outcome, Rollouts
from trainer_server.data.sources import TaskSource

# The failure rate is taken over this many steps' worth of rollouts, so that one bad task does not stop a run.
_WINDOW_STEPS = 4
_MAX_TOO_LONG_IN_A_ROW = 256
_MAX_INCOMPLETE_IN_A_ROW = 32


@dataclass
class Batch:
    """The groups to train on, and every outcome that came in while they were gathered."""

    groups: dict[GroupId, Outcome] = field(default_factory=dict)
    seen: list[Outcome] = field(default_factory=list)
    refilled: int = 0
    # Groups that were left out because some of their rollouts had failed.
    incomplete: int = 0
    # How many tasks were being drawn less often, with `flat_task_rate`.
    flat_tasks: int | None = None
    # How often supervised data has been gone through, with this batch.
    epoch: float | None = None
    # For how long the groups that were seen had been running, together.
    group_seconds: float = 0


class RolloutPool:
    """A group holds a slot from its admission until the weights that learnt from it are being served.

    There are slots for `max_staleness` + 1 steps. A slow group keeps its slot and is trained on whenever it is done.
    """

    def __init__(
        self, config: DataConfig, sources: dict[str, TaskSource], rollouts: Rollouts, step: int, state: Json | None
    ) -> None:
        self._config = config
        self._sources = sources
        self._mixer = SourceMixer({name: source.config.weight for name, source in sources.items()}, state)
        self._flat: FlatTasks | None = None
        if config.flat_task_rate < 1:
            self._flat = FlatTasks(config.flat_task_rate, config.seed, (state or {}).get("flat", {}))
        # Whether each whole group of this step had equal rewards. It counts once the step is finished.
        self._was_flat: dict[GroupId, bool] = {}
        self._rollouts = rollouts
        self._admitted: dict[GroupId, asyncio.Task[Outcome]] = {}
        # Each with the seconds that it took.
        self._finished: asyncio.Queue[tuple[GroupId, float]] = asyncio.Queue()
        self._clock = BusyClock()
        self._slots = 0
        # They stay open until their step is finished, so that a run which stops before that draws them again.
        self._left_out: list[GroupId] = []
        self._incomplete_in_a_row = 0
        self._too_long_in_a_row = Counter[str]()
        group_size = max(source.config.group_size for source in sources.values())
        size = config.groups_per_step * group_size
        # A resumed run's earlier steps count as sound, or one bad task could stop every attempt to resume.
        self._recent = deque[MeshError | None]([None] * size * min(step, _WINDOW_STEPS), _WINDOW_STEPS * size)

    async def next_batch(self, steps_left: int) -> Batch:
        config = self._config
        batch = Batch(flat_tasks=None if self._flat is None else len(self._flat))
        self._slots = min(config.max_staleness + 1, steps_left) * config.groups_per_step
        while len(batch.groups) < config.groups_per_step:
            self._admit()
            group_id, seconds = await self._finished.get()
            batch.group_seconds += seconds
            outcome = self._admitted[group_id].result()
            batch.seen.append(outcome)
            self._count(outcome, self._sources[group_id.source])
            if not outcome.episodes:
                self._leave_out(group_id)
            elif outcome.errors:
                # What fails may depend on the answer, as when only wrong ones reach a judge. The rest would be skewed.
                batch.incomplete += 1
                self._leave_out(group_id)
            else:
                self._take(group_id, outcome, batch)
        self._stop_if_failing(out_of=len(self._recent))
        batch.groups = dict(sorted(batch.groups.items()))
        return batch

    def release(self, *group_ids: GroupId) -> None:
        """End the step that has learnt from these."""
        for group_id in group_ids:
            drop_bulk(self._admitted.pop(group_id).result().episodes)
        self._mixer.open.difference_update(group_ids, self._left_out)
        self._left_out.clear()
        if self._flat is not None:
            for group_id, is_flat in sorted(self._was_flat.items()):
                self._flat.note(group_id.source, self._task_of(group_id), is_flat=is_flat)
        self._was_flat.clear()

    def state(self) -> Json:
        return self._mixer.state() | ({} if self._flat is None else {"flat": self._flat.state()})

    @property
    def running(self) -> int:
        return sum(not task.done() for task in self._admitted.values())

    @property
    def running_seconds(self) -> float:
        """For how long in all any group has been running."""
        return self._clock.seconds

    def close(self) -> None:
        for task in self._admitted.values():
            if not task.cancel() and not task.cancelled():
                task.exception()  # The first one has been reported.

    def _take(self, group_id: GroupId, outcome: Outcome, batch: Batch) -> None:
        is_flat = all_equal(trajectory for episode in outcome.episodes for trajectory in episode.trajectories)
        self._was_flat[group_id] = is_flat
        if is_flat and batch.refilled < self._config.max_refills:
            batch.refilled += 1
            self._leave_out(group_id)
        else:
            batch.groups[group_id] = outcome

    def _task_of(self, group_id: GroupId) -> int:
        return self._sources[group_id.source].task_of(group_id.number)

    def _passes_over(self, group_id: GroupId) -> bool:
        if self._flat is None:
            return False
        return self._flat.passes_over(group_id.source, self._task_of(group_id), group_id.number)

    def _leave_out(self, group_id: GroupId) -> None:
        drop_bulk(self._admitted.pop(group_id).result().episodes)
        self._left_out.append(group_id)

    def _admit(self) -> None:
        while len(self._admitted) < self._slots:
            group_id = self._mixer.next_group(self._passes_over)
            source = self._sources[group_id.source]
            work = self._rollouts.of_task(source, self._task_of(group_id), source.config.group_size, group_id.number)
            self._admitted[group_id] = asyncio.create_task(work)
            self._admitted[group_id].add_done_callback(partial(self._note_finished, group_id, time.monotonic()))
            self._clock.begin()

    def _note_finished(self, group_id: GroupId, began: float, task: object) -> None:
        self._clock.end()
        self._finished.put_nowait((group_id, time.monotonic() - began))

    def _count(self, outcome: Outcome, source: TaskSource) -> None:
        self._recent += [*outcome.errors, *(None for _ in outcome.rows)]
        # Failures tend to come back first, so until the batch is whole they are set against a full window.
        self._stop_if_failing(out_of=self._recent.maxlen or 0)
        if outcome.episodes:
            self._incomplete_in_a_row = self._incomplete_in_a_row + 1 if outcome.errors else 0
        if self._incomplete_in_a_row >= max(_MAX_INCOMPLETE_IN_A_ROW, self._slots):
            problem = f"{self._incomplete_in_a_row} groups in a row had a failed rollout, so none could be trained on"
            raise RunError(f"{problem}. The last: {outcome.errors[0]}")
        left_out = outcome.too_long == source.config.group_size
        self._too_long_in_a_row[source.name] = self._too_long_in_a_row[source.name] + 1 if left_out else 0
        if (count := self._too_long_in_a_row[source.name]) >= min(2 * len(source.train), _MAX_TOO_LONG_IN_A_ROW):
            limits = "max_prompt_tokens, max_sequence_tokens or the model's context"
            raise UsageError(f"sources.{source.name}: {count} prompts in a row were too long for {limits}")

    def _stop_if_failing(self, out_of: int) -> None:
        stop_if_failing([error for error in self._recent if error], out_of, len(self._recent), self._config)


def stop_if_failing(errors: list[MeshError], out_of: int, seen: int, config: DataConfig) -> None:
    if len(errors) > config.max_failure_rate * out_of:
        rate = f"{len(errors)} of the last {seen} rollouts failed"
        raise RunError(f"{rate}, above max_failure_rate ({config.max_failure_rate:g}). The first: {errors[0]}")
