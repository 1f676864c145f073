"""Moving GPUs: the trainer drains to a checkpoint and stops, and it starts again with its sampler in their new places.

So a move is a resume, and a kill at any moment of it leaves a run that resumes on one split or the other.
"""

import asyncio
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ng_core.client.directory import reached_from
from ng_core.config.load import MeshConfig
from ng_core.config.moves import Move, read_moves, write_moves
from ng_core.config.placement import Auto, Plan
from ng_core.protocol.errors import MeshError
from ng_core.protocol.training import LoadReport, TrainerStatus
from rollmesh.balancing.balancer import Balancer, Proposal
from rollmesh.balancing.configs import configs_by_split
from rollmesh.launch.local import Launcher

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

logger = logging.getLogger(__name__)


class Mover:
    """Make it as the servers start, because it takes the time of their start for the cost of a move."""

    def __init__(self, config: MeshConfig, plan: Plan, auto: Auto, launcher: Launcher, folder: Path) -> None:
        self._launcher = launcher
        self._folder = folder
        self._trainer = auto.trainer
        self._configs = configs_by_split(config, plan, auto)
        # The sampler, and all that have to learn of its new replicas.
        own = dict.fromkeys(instance.process_name for instance in launcher.own)
        self._keys = [key for key in own if auto.sampler in reached_from(key, launcher.instances)]
        self._saved = read_moves(folder)
        overwrites = config.servers[auto.trainer].valid.training_setup().overwrites
        self._balancer = Balancer(list(self._configs), auto.split, [] if overwrites else read_moves(folder))
        self._began = time.monotonic()
        self._start_seconds: float | None = None
        self._seen_step: int | None = None
        self._has_warned = False
        # The one for which the trainer has been told to stop.
        self._due: Proposal | None = None

    @classmethod
    def of(cls, config: MeshConfig, launcher: Launcher, folder: Path) -> "Mover | None":
        plan = config.placement
        return cls(config, plan, plan.auto, launcher, folder) if plan and plan.auto else None

    async def look(self, mesh: "Mesh", status: TrainerStatus) -> None:
        """Take a status of a trainer at work, and bring that to a stop if a move is worth it."""
        if self._start_seconds is None:
            self._start_seconds = time.monotonic() - self._began
        if status.step == self._seen_step and status.state != "drained":
            return
        self._seen_step = status.step
        try:
            await self._steer(mesh, status, self._start_seconds)
        except MeshError as error:
            # Otherwise the trainer has died, and its next process starts without a drain.
            if not error.retryable:
                raise

    async def move_if_due(self, status: TrainerStatus) -> bool:
        """Take the status of a trainer that has ended, and say whether its run goes on."""
        due = self._due
        self._due = None
        if not (due and status.state == "stopped" and status.step == due.move.step):
            return False
        logger.info("Step %d: moving from %s to %s; %s", status.step, due.move.source, due.move.target, due.reason)
        self._balancer.make(due.move)
        self._save()
        await self._restart()
        return True

    async def move_back(self, error: Exception) -> bool:
        """Take a failure, and say whether the run goes on. Too few ranks for the model would fail at every resume."""
        move: Move | None = self._balancer.retreat()
        if not (move and move.target in self._configs):
            return False
        cause = str(error).partition("\n")[0]
        logger.warning("No step was trained with %s: %s\nMoving back to %s", move.source, cause, move.target)
        # This is saved only once the trainer is at work. If it fails here too, the move was not the cause.
        self._balancer.make(move)
        await self._restart()
        return True

    async def _steer(self, mesh: "Mesh", status: TrainerStatus, start_seconds: float) -> None:
        report = LoadReport.model_validate(await mesh.call_json(self._trainer, "/load"))
        self._balancer.observe(status.step, report)
        self._save()
        proposal = self._balancer.propose(report, status.max_steps or 0, start_seconds)
        if proposal and not await self._may_restart():
            proposal = None
        if bool(proposal) != report.is_draining:
            await mesh.call(self._trainer, "/drain", b"{}", method="POST" if proposal else "DELETE")
        elif proposal and status.state == "drained":
            self._due = proposal
            await mesh.call(self._trainer, "/stop", b"{}")

    async def _may_restart(self) -> bool:
        changes = await asyncio.to_thread(self._launcher.changes_of, self._keys)
        if changes and not self._has_warned:
            logger.warning("auto moves no GPU while servers would come back as other versions: %s", "; ".join(changes))
        self._has_warned = bool(changes)
        return not changes

    async def _restart(self) -> None:
        self._began = time.monotonic()
        self._start_seconds = None
        self._seen_step = None
        await self._launcher.restart(self._keys, self._configs[self._balancer.split])

    def _save(self) -> None:
        if self._balancer.moves == self._saved:
            return
        try:
            write_moves(self._folder, self._balancer.moves)
        except OSError as error:
            logger.warning("the split is not saved, so a resumed run must find it again: %s", error)
        self._saved = [move.model_copy() for move in self._balancer.moves]
