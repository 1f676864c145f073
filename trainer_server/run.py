"""A run's parts and its state: what the loop works with, and what a checkpoint brings back."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ng_core.client.input_check import InputCheck, InputsChanged
from ng_core.client.runner import Runner
from ng_core.jsontext import Json
from ng_core.modeling.devices import prefer_huge_pages
from ng_core.protocol.errors import RunError, UsageError
from ng_core.protocol.weights import WeightsReport
from ng_core.server.base import Context
from trainer_server import components, metrics
from trainer_server.backends.base import Learner
from trainer_server.best import Best, Ranking
from trainer_server.collocation import Collocation
from trainer_server.config import TrainerConfig
from trainer_server.conflicts import policy_problem
from trainer_server.data.examples import ExamplePool, Examples
from trainer_server.data.feedback import FeedbackPool
from trainer_server.data.pool import RolloutPool
from trainer_server.data.rollouts import Rollouts
from trainer_server.data.sources import TaskSource
from trainer_server.data.teachers import Teachers
from trainer_server.distributed.ranks import Ranks
from trainer_server.drain import Drain
from trainer_server.fingerprint import reached_servers, run_fingerprint
from trainer_server.load_meter import LoadMeter
from trainer_server.objectives.advantages import Estimator
from trainer_server.start import find_start
from trainer_server.storage.run_folder import RunFolder
from trainer_server.trackers import Trackers
from trainer_server.weight_sync.source import WeightSource
from trainer_server.weight_sync.sync import WeightSync
from trainer_server.weight_sync.turns import DeviceTurns

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh
    from trainer_server.data.demonstrations import Demonstrations

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


class Unchanged(RunError):
    """An update was refused before it moved a weight, so the last step can still be saved."""


class Run:
    """Making one reads the last checkpoint's state. It loads no model and changes no result."""

    # `load` sets these.
    learner: Learner
    estimate: Estimator
    mini_batches: components.Batcher
    _weights: WeightSource
    _turns: DeviceTurns
    # Only until the policy has imitated them.
    demonstrations: "Demonstrations | None" = None

    def __init__(
        self, config: TrainerConfig, sources: dict[str, TaskSource], context: Context, mesh: "Mesh", *, afresh: bool
    ) -> None:
        self.config = config
        self.sources = sources
        self.examples = Examples(config, context) if config.is_supervised else None
        self.folder = RunFolder(config.folder)
        self._checkpointer = self.folder.checkpointer

        fingerprint = run_fingerprint(context, sources, self.examples)
        self.start = find_start(config, self._checkpointer, fingerprint, afresh=afresh)
        self.inputs = InputCheck(mesh, reached_servers(context), self.start.fingerprint, [config.folder])
        self.step = self.start.step
        # The last step that needs no further checkpoint.
        self._saved_step = self.step
        self.ranking = Ranking(config, self.start.first_step)
        if self.start.is_resumed:
            self.folder.rows = self.folder.saved_rows(self.step)

        self.sync = WeightSync(mesh, config, self.folder.sync)
        self._teachers = Teachers(config, mesh)
        runner = Runner(mesh, config.max_attempts)
        self.rollouts = Rollouts(config, runner, self.sync, self._teachers, self._add_failure)
        self.pool = self._make_pool(mesh)
        self.meter = LoadMeter(config)
        self.drain = Drain(config)
        self.placed_gpus = metrics.of_placement(mesh.book[context.key], mesh.book[config.model_server.name])
        self.ranks = Ranks(config)
        self._url = mesh.book[context.key][0].url
        self._worker = ThreadPoolExecutor(1, "backend")
        self._trackers: Trackers | None = None

        self.phase = "loading"
        self.unpaused = asyncio.Event()
        self.unpaused.set()
        # Held while weights, step and data position do not belong together. The flag stays false if that broke off.
        self._lock = asyncio.Lock()
        self._is_consistent = False

    @property
    def has_validation_tasks(self) -> bool:
        return any(len(source.validation) for source in self.sources.values())

    @property
    def has_validation(self) -> bool:
        return self.has_validation_tasks or bool(self.examples and len(self.examples.validation))

    @property
    def has_steps_left(self) -> bool:
        return self.step < self.config.max_steps and not self.ranking.has_stalled(self.folder.rows)

    @property
    def is_finished(self) -> bool:
        return self.start.is_resumed and not self.has_steps_left and self._checkpointer.final_step() == self.step

    @property
    def running_seconds(self) -> float:
        return self.pool.running_seconds if isinstance(self.pool, RolloutPool) else 0

    @property
    def best(self) -> Best | None:
        """This is the best validation that has a checkpoint."""
        return self.ranking.best(self.folder.rows, self._checkpointer.steps()) if self.config.keep_best else None

    async def load(self) -> None:
        config = self.config
        for name in ("early_stopping_patience", "best_metric"):
            if getattr(config, name) and not self.has_validation:
                raise UsageError(f"{name} needs something to validate on; set validation_fpath")
        if not config.embodied:
            prefer_huge_pages()
        # These take seconds, in which the model server loads too.
        self.estimate = await self.in_worker(components.load_estimator, config)
        self.mini_batches = await self.in_worker(components.load_batcher, config)
        make_learner = await self.in_worker(components.prepare_learner, config, self.ranks, self._url)
        try:
            await self.inputs.confirm()
        except InputsChanged as error:
            raise UsageError(str(error)) from None
        policy = await self._policy_to_train()
        await self._teachers.require_same_vocabulary()
        if config.vla and config.vla.warm_start and not (self.start.is_resumed or self.start.parent):
            from trainer_server.data.demonstrations import Demonstrations

            self.demonstrations = await self.in_worker(Demonstrations, config.vla.warm_start, policy, config.seed)
        await self._load_learner(make_learner, policy)
        # Before anything is admitted, because the sampler may still have weights from after the checkpoint.
        await self.sync.publish(self.step)
        if not config.check:
            await self._start_trackers()
        # Not sooner: a run that fails to start must not cost the one that +overwrite would replace.
        start = self.start
        resumed_step = start.step if start.is_resumed else None
        await self.in_worker(self.folder.begin, resumed_step, start.fingerprint, start.position, start.parent)
        self._is_consistent = True

    async def in_worker(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._worker, function, *arguments)

    @contextlib.asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        async with self._lock:
            self.phase = "updating"
            self.folder.lock.stop_if_moved()
            await self._turns.sleep_sampler()
            self._is_consistent = False
            try:
                yield
            except Unchanged:
                self._is_consistent = True
                raise
            self._is_consistent = True

    async def wait_while_paused(self) -> None:
        self.phase = "paused"
        await self.unpaused.wait()

    async def wait_while_drained(self) -> None:
        if self.step == self.drain.step:
            self.phase = "drained"
            await self.drain.until_cancelled()

    async def publish_weights(self) -> None:
        self.phase = "syncing"
        self.folder.lock.stop_if_moved()
        await self.sync.publish(self.step)

    def record(self, values: Json, rollouts: Iterable[Json], name: str) -> None:
        row = metrics.row_at(self.step, values)
        self.folder.episodes.save(f"{name}_{self.step}", rollouts)
        self.folder.add_row(row)
        if self._trackers:
            self._trackers.add(row)

    async def checkpoint(self, then: Callable[[], object] = lambda: None) -> None:
        """Save the last finished step, unless it is saved already. `then` runs before the next can begin."""
        async with self._lock:
            if self._is_consistent and self.step != self._saved_step and not self.config.check:
                async with self._turns.learners_turn(self._weights):
                    await self.in_worker(self._checkpointer.save_checkpoint, self._state(), self.learner.save)
                    self._saved_step = self.step
                    await self.in_worker(self._keep_last_and_best)
            then()

    async def end_warm_start(self) -> None:
        """Its result is the checkpoint of step 0, so that no later start repeats it."""
        self.demonstrations = None
        self._saved_step = -1
        await self.checkpoint()

    async def keep_if_best(self) -> None:
        """Call this after a validation."""
        best = self.ranking.best(self.folder.rows, {*self._checkpointer.steps(), self.step})
        if not (self.config.keep_best and best and best.step == self.step):
            return
        await self.checkpoint()
        async with self._lock:
            await self.in_worker(self._keep_last_and_best)

    @contextlib.asynccontextmanager
    async def evaluating(self) -> AsyncIterator[None]:
        """The learner has the devices meanwhile."""
        async with self._lock, self._turns.learners_turn(self._weights):
            yield

    async def save_final(self) -> None:
        self.phase = "saving"
        async with self._turns.learners_turn(self._weights):
            await self.in_worker(self._checkpointer.save_final, self.step, self.learner.finish)

    def close(self) -> None:
        self.pool.close()
        self.sync.close()
        self.ranks.close()

    async def end(self) -> None:
        if self.sync.can_wake_sampler:  # As after a failed update. The sampler may outlive us.
            await self._turns.wake_sampler(self._weights)
        self.close()
        if self._trackers:
            await self.in_worker(self._trackers.close)

    def _state(self) -> Json:
        start = self.start
        state = {"step": self.step, "id": start.id, "data": self.pool.state(), "fingerprint": start.fingerprint}
        return state | ({"parent": start.parent} if start.parent else {})

    def _keep_last_and_best(self) -> None:
        best = self.best
        self.folder.mark_best(best)
        self._checkpointer.prune(self.config.keep_last, best.step if best else None)

    def _make_pool(self, mesh: "Mesh") -> RolloutPool | FeedbackPool | ExamplePool:
        if self.examples:
            return ExamplePool(self.config, self.examples, mesh, self.rollouts.note_failure, self.start.position)
        if self.config.feedback:
            return FeedbackPool(self.config, mesh, self.sync, self.start.position)
        return RolloutPool(self.config, self.sources, self.rollouts, self.step, self.start.position)

    async def _policy_to_train(self) -> WeightsReport:
        """Return what the model server says of its weights, with the trainer's own `model_name` if it has one."""
        policy = await self.sync.policy()
        is_vla = "family" in (policy.blueprint or {})
        if problem := policy_problem(self.config, policy.blueprint is not None, is_vla):
            raise UsageError(problem)
        if self.config.model_name:
            policy = policy.model_copy(update={"model_name": self.config.model_name, "revision": None})
        name = policy.model_name
        if name and self._checkpointer.would_replace(Path(name)):
            raise UsageError(f"the model, {name}, is among this run's own results; choose another +output_dir")
        return policy

    async def _load_learner(self, make_learner: components.LearnerFactory, policy: WeightsReport) -> None:
        checkpoint = await self.in_worker(self.start.verified_checkpoint, self._checkpointer)
        if checkpoint:
            logger.info("%s from %s", "resuming" if self.start.is_resumed else "branching", checkpoint)
        else:
            logger.info("training %s", policy.model_name or "a new network")
        collocation = await self.in_worker(Collocation.of, self.config, policy.abilities)
        self._turns = DeviceTurns(collocation, self.sync)
        await self._turns.sleep_sampler()
        self.learner = await self.in_worker(make_learner, self.config, policy, checkpoint)
        self._weights = WeightSource(self.learner, self.in_worker, collocation)
        self.sync.choose_transport(self._weights, policy.abilities, collocation)

    async def _start_trackers(self) -> None:
        start = self.start
        first_step = self.step + 1 if start.is_resumed else 0
        rows = list(self.folder.rows)
        self._trackers = await self.in_worker(Trackers, self.config, start.id, start.fingerprint, first_step, rows)

    def _add_failure(self, failure: Json) -> None:
        self.folder.add_failure({"step": self.step, **failure})
