"""Start a trainer with the servers that it reaches, follow its run, and stop them."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ng_core.client.directory import reached_from
from ng_core.config.load import MeshConfig
from ng_core.config.servers import ServerSpec
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, ResumableError, RunError, UsageError
from ng_core.protocol.training import TrainerStatus
from rollmesh.balancing.mover import Mover
from rollmesh.handover.of_training import TrainingHandover
from rollmesh.launch.choice import launcher_for
from rollmesh.launch.layout import instances_of
from rollmesh.launch.local import Launcher
from rollmesh.launch.log_sink import LogSink

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_AT_WORK = ("syncing", "sampling", "paused", "validating", "updating", "drained")
_ENDINGS = ("done", "stopped", "failed")


class TrainingDisplay(Protocol):
    """A training run needs this from whoever shows it."""

    @property
    def log_sink(self) -> LogSink:
        """It takes the logs of the run's servers."""

    def trainer_status(self) -> AbstractContextManager[Callable[[TrainerStatus], None]]:
        """The context lasts while the trainer is watched. It yields a function that takes each status."""

    def trainer_ready(self, trainer_url: str, policy_url: str) -> None:
        """Say that the trainer has loaded its model and begun."""

    def metrics_row(self, row: Json) -> None:
        """Show a new line of `metrics.jsonl`."""

    def stopped(self) -> None:
        """Say that the run was cancelled, and how to go on with it."""


def trainer_of(config: MeshConfig) -> ServerSpec:
    trainers = [spec for spec in config.servers.values() if spec.kind == "trainer_server"]
    if not trainers:
        raise UsageError("the config has no trainer; add configs/train.yaml to +config_paths")
    if len(trainers) > 1:
        raise UsageError(f"the config has {len(trainers)} trainers")
    return trainers[0]


def folder_of(trainer: ServerSpec, config: MeshConfig) -> Path:
    return trainer.valid.training_setup().folder or config.settings.output_dir


async def train(config: MeshConfig, display: TrainingDisplay) -> TrainerStatus:
    """Return the trainer's last status, whose state is `done` or `stopped`."""
    trainer = trainer_of(config)
    instances = instances_of(config)
    keys = reached_from(trainer.key, instances)
    log_dir = folder_of(trainer, config) / "logs"
    # Users who give feedback must find the servers at their configured ports.
    free_ports = not trainer.valid.training_setup().takes_feedback
    handover = TrainingHandover(config, trainer, instances, folder_of(trainer, config))
    launcher_type = launcher_for(config)
    async with launcher_type(config, instances, keys, display.log_sink, log_dir, free_ports=free_ports) as launcher:
        logger.info("Starting %s", ", ".join(keys))
        mover = Mover.of(config, launcher, folder_of(trainer, config))
        return await follow(trainer, launcher, display, handover, mover)


async def follow(
    trainer: ServerSpec,
    launcher: Launcher,
    display: TrainingDisplay,
    handover: TrainingHandover,
    mover: Mover | None = None,
) -> TrainerStatus:
    """Watch a trainer's run until it ends, and return its last status. Cancelling this saves the run first."""
    from ng_core.client.mesh import Mesh

    async with contextlib.aclosing(Mesh(launcher.directory(trainer.key))) as mesh:
        watch = _TrainerWatch(mesh, trainer, display, handover)
        try:
            while True:
                try:
                    status = await launcher.during(watch.until_it_ends(mover))
                    _raise_if_failed(status)
                except (RunError, UsageError) as error:
                    watch.forget_trainer()
                    if not (mover and await mover.move_back(error)):
                        raise
                else:
                    watch.forget_trainer()
                    if not (mover and await mover.move_if_due(status)):
                        return status
        except asyncio.CancelledError:
            if watch.has_seen_trainer:
                await launcher.during(watch.save_and_stop())
            display.stopped()
            raise


def _raise_if_failed(status: TrainerStatus) -> None:
    error = status.error
    if not error:
        return
    if error.type == ErrorType.BAD_CONFIG:
        raise UsageError(error.message)
    if status.checkpoint:
        raise ResumableError(f"{error.message}\nThe last checkpoint is {status.checkpoint}.")
    raise RunError(error.message)


class _TrainerWatch:
    """It asks for the trainer's status, and hands the display each row of metrics once."""

    def __init__(self, mesh: "Mesh", trainer: ServerSpec, display: TrainingDisplay, handover: TrainingHandover) -> None:
        self._mesh = mesh
        self._key = trainer.key
        self._policy = trainer.valid.training_setup().policy or trainer.references[0]
        self._display = display
        self._handover = handover
        self._has_begun = False
        self._shown: list[Json] = []
        self._step: int | None = None

    @property
    def has_seen_trainer(self) -> bool:
        return self._step is not None

    def forget_trainer(self) -> None:
        """Its process has ended its work, so there is nothing to save until another one answers."""
        self._step = None

    async def until_it_ends(self, mover: Mover | None) -> TrainerStatus:
        if not self._has_begun:
            status = await self._until(*_AT_WORK, *_ENDINGS)
            self._handover.write_if_begun()
            if status.state in _ENDINGS:
                return status
            self._has_begun = True
            book = self._mesh.book
            self._display.trainer_ready(str(book[self._key][0].url), str(book[self._policy][0].url))
        return await self._until(*_ENDINGS, mover=mover)

    async def _until(self, *states: str, mover: Mover | None = None) -> TrainerStatus:
        with self._display.trainer_status() as show:
            while True:
                if status := await self._look():
                    if status.state in states:
                        return status
                    show(status)
                    if mover and status.state in _AT_WORK:
                        await mover.look(self._mesh, status)
                await asyncio.sleep(_POLL_SECONDS)

    async def save_and_stop(self) -> None:
        if self._step == 0:  # The first step may have ended since the last look.
            await self._look()
        if self._step:
            logger.warning("Saving the last finished step. Press Ctrl-C again to stop at once.")
            await self._mesh.call(self._key, "/stop", b"{}")
            await self._until(*_ENDINGS)

    async def _look(self) -> TrainerStatus | None:
        """Return None if the trainer has died, and the launcher is starting it again."""
        try:
            reply = await self._mesh.call_json(self._key, "/status")
        except MeshError as error:
            if not error.retryable:
                raise
            return None
        status = TrainerStatus.model_validate(reply)
        self._step = status.step
        for row in status.metrics:
            if row not in self._shown:
                self._display.metrics_row(row)
        self._shown = status.metrics or self._shown
        return status
