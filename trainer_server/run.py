"""A run's parts and its state: what the loop works with, and what a checkpoint brings back."""

import asyncio
import contextlib
import logging
import math
import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ng_core.client.addresses import reached_from
from ng_core.client.input_check import InputCheck, InputsChanged
from ng_core.client.runner import Runner
from ng_core.config.implementations import load_function
from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json
from ng_core.modeling.devices import prefer_huge_pages
from ng_core.protocol.episode import Episode
from ng_core.protocol.errors import MeshError, RunError, UsageError
from ng_core.protocol.weights import Abilities
from ng_core.server.base import Context
from trainer_server import metrics
from trainer_server.backends.base import Learner
from trainer_server.collocation import Collocation
from trainer_server.config import TrainerConfig
from trainer_server.conflicts import policy_problem
from trainer_server.data import batching
from trainer_server.data.feedback import FeedbackPool
from trainer_server.data.pool import Pool
from trainer_server.data.rollouts import Rollouts
from trainer_server.data.sources import Order, Source
from trainer_server.distributed.ranks import Ranks
from trainer_server.objectives.advantages import ESTIMATORS, GAE, Estimator
from trainer_server.run_folder import RunFolder
from trainer_server.trackers import Trackers
from trainer_server.weight_sync.source import WeightSource
from trainer_server.weight_sync.sync import WeightSync

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


class Unchanged(RunError):
    """An update was refused before it moved a weight, so the last step can still be saved."""


class Run:
    """Making one reads the data and the last checkpoint's state. It loads no model and changes no result."""

    learner: Learner
    collocation: Collocation
    estimate: Estimator
    mini_batches: Callable[[list[list[Episode]], Estimator, TrainerConfig], list[Any]]
    pool: Pool | FeedbackPool

    def __init__(self, config: TrainerConfig, context: Context, mesh: "Mesh", *, afresh: bool) -> None:
        self.config = config
        self.sources = {name: Source(name, config, context) for name in config.sources}
        self.folder, fingerprint = RunFolder(config.folder), self._take_fingerprint(context)
        state = None if afresh else self.folder.saved_state(fingerprint)
        self._fingerprint = fingerprint.after(state["fingerprint"] if state else {})
        instances = context.directory.instances
        reached = reached_from(context.key, instances)
        self.inputs = InputCheck(
            mesh, (i for i in instances if i.process_name in reached), self._fingerprint, [config.folder]
        )
        self.step: int = state["step"] if state else 0
        if self.step > config.max_steps:
            raise UsageError(f"max_steps is {config.max_steps}, but {config.folder} is already at step {self.step}")
        self._saved_step = self.step if state else None
        # Weights & Biases knows the run by this.
        self._id: str = state["id"] if state else secrets.token_hex(11)
        self.sync = WeightSync(mesh, config, self.folder.sync)
        self.rollouts = Rollouts(config, Runner(mesh, config.max_attempts), self.sync, self._add_failure)
        position = self._saved_position = state and state["data"]
        if config.feedback:
            self.pool = FeedbackPool(config, mesh, self.sync, position)
        else:
            order = Order({name: source.config.weight for name, source in self.sources.items()}, position)
            self.pool = Pool(config, self.sources, order, self.rollouts, self.step)
        self.phase, self.unpaused = "loading", asyncio.Event()
        self.unpaused.set()
        # Held while weights, step and data position do not belong together. `_whole` stays false if that broke off.
        self._lock, self._whole = asyncio.Lock(), False
        self._worker = ThreadPoolExecutor(1, "backend")
        self._trackers: Trackers | None = None
        self.ranks, self._url = Ranks(config), mesh.book[context.key][0].url

    @property
    def is_finished(self) -> bool:
        return self.step == self.config.max_steps and self.folder.final_step() == self.step

    async def load(self) -> None:
        config, resumed = self.config, self._saved_step is not None
        if not config.embodied:
            prefer_huge_pages()
        built_in = ESTIMATORS.get("raw" if config.advantage == GAE else config.advantage)
        self.estimate = built_in or await self.in_worker(load_function, config.advantage)
        # Meanwhile the model server loads too.
        make_learner = await self.in_worker(self._prepare_learner)
        try:
            await self.inputs.confirm()
        except InputsChanged as error:
            raise UsageError(str(error)) from None
        policy = await self.sync.policy()
        if problem := policy_problem(config, gives_actions="blueprint" in policy):
            raise UsageError(problem)
        policy |= {"model_name": config.model_name, "revision": None} if config.model_name else {}
        if (name := policy["model_name"]) and self.folder.would_replace(Path(name)):
            raise UsageError(f"the model, {name}, is among this run's own results; choose another +output_dir")
        checkpoint = await self.in_worker(self.folder.verified_checkpoint) if resumed else None
        logger.info("resuming from %s" if resumed else "training %s", checkpoint or name or "a new network")
        abilities = Abilities.model_validate(policy.get("abilities", {}))
        self.collocation = await self.in_worker(Collocation.of, config, abilities)
        await self._take_devices()
        self.learner = await self.in_worker(make_learner, config, policy, checkpoint)
        self._weights = WeightSource(self.learner, self.in_worker, self.collocation)
        self.sync.choose_transport(self._weights, abilities, self.collocation)
        # Before anything is admitted, because the sampler may still have weights from after the checkpoint.
        await self.sync.publish(self.step)
        if not config.check:
            rows = self.folder.saved_rows(self.step) if resumed else []
            self._trackers = await self.in_worker(
                Trackers, config, self._id, self._fingerprint, self.step + resumed, rows
            )
        # Not sooner: a run that fails to start must not cost the one that +overwrite would replace.
        await self.in_worker(self.folder.begin, self._saved_step, self._fingerprint, self._saved_position)
        self._whole = True

    async def in_worker(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._worker, function, *arguments)

    @contextlib.asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        async with self._lock:
            self.phase = "updating"
            self.folder.stop_if_moved()
            await self._take_devices()
            self._whole = False
            try:
                yield
            except Unchanged:
                self._whole = True
                raise
            self._whole = True

    async def wait_while_paused(self) -> None:
        self.phase = "paused"
        await self.unpaused.wait()

    async def publish_weights(self) -> None:
        self.phase = "syncing"
        self.folder.stop_if_moved()
        await self.sync.publish(self.step)

    def record(self, values: Json, rollouts: Iterable[Json], name: str) -> None:
        finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()}
        self.folder.save_episodes(f"{name}_{self.step}", rollouts)
        self.folder.add_row(row := {"step": self.step} | metrics.beside(finite, {"step": self.step}))
        if self._trackers:
            self._trackers.add(row)

    async def checkpoint(self, then: Callable[[], object] = lambda: None) -> None:
        """Save the last finished step, unless it is saved already. `then` runs before the next can begin."""
        async with self._lock:
            if self._whole and self.step != (self._saved_step or 0) and not self.config.check:
                state = {"step": self.step, "id": self._id, "data": self.pool.state()}
                state["fingerprint"] = self._fingerprint
                async with self._turn_to_save():
                    await self.in_worker(self.folder.save_checkpoint, state, self.learner.save, self.config.keep_last)
                    self._saved_step = self.step
            then()

    async def save_final(self) -> None:
        self.phase = "saving"
        async with self._turn_to_save():
            await self.in_worker(self.folder.save_final, self.step, self.learner.finish)

    def close(self) -> None:
        self.pool.close()
        self.sync.close()
        self.ranks.close()

    async def end(self) -> None:
        if self.sync.can_wake_sampler:  # As after a failed update. The sampler may outlive us.
            await self._return_devices()
        self.close()
        if self._trackers:
            await self.in_worker(self._trackers.close)

    def _prepare_learner(self) -> Callable[[TrainerConfig, Json, Path | None], Learner]:
        """Choose the batcher, and what makes the learner from the model server's report and a checkpoint."""
        if self.config.embodied:
            from trainer_server.data.transitions import mini_batches

            self.mini_batches = mini_batches
        else:
            self.mini_batches = batching.mini_batches
        if self.config.nodes > 1:
            logger.info("each further node joins with: python -m trainer_server.node %s NUMBER", self._url or "URL")
        if self.config.is_sharded:
            self.ranks.gather()
            return self.ranks.load
        from trainer_server.learner import TorchLearner, backend_class

        backend_class(self.config)  # Importing it takes seconds, which the model server needs too.
        return TorchLearner

    async def _take_devices(self) -> None:
        """The next push gives them back."""
        if self.collocation.takes_turns:
            await self.sync.release()

    @contextlib.asynccontextmanager
    async def _turn_to_save(self) -> AsyncIterator[None]:
        # A sampler that has broken down must not cost the checkpoint.
        with contextlib.suppress(MeshError):
            await self._take_devices()
        try:
            yield
        finally:
            if self.collocation.takes_turns:
                await self._return_devices()

    async def _return_devices(self) -> None:
        with contextlib.suppress(RunError):  # Ranks that have failed hold no memory.
            await self._weights.make_room()
        try:
            await self.sync.push_again()
        except (MeshError, RunError) as error:  # The next push meets it again.
            logger.warning("the sampler did not take its devices back: %s", error)

    def _add_failure(self, failure: Json) -> None:
        self.folder.add_failure({"step": self.step, **failure})

    def _take_fingerprint(self, context: Context) -> Fingerprint:
        instances = context.directory.instances
        reached = reached_from(context.key, instances)
        parts = {f"{i.process_name}.": i.fingerprint for i in instances if i.process_name in reached}
        parts |= {f"sources.{name}.": source.fingerprint() for name, source in self.sources.items()}
        return Fingerprint.of_parts(parts, context.scrub)
