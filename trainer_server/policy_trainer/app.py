"""The trainer as a server: it starts or resumes its run, says how that is going, and takes orders."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from ng_core.config.capabilities import Capability
from ng_core.config.schema import ServerConfig
from ng_core.config.tree import KeyPath
from ng_core.protocol.body import ErrorDetail
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, RunError, UsageError
from ng_core.protocol.training import LoadReport, TrainerStatus
from ng_core.server.base import Server
from ng_core.server.guard import Audience
from ng_core.server.routes import Route
from trainer_server import loop
from trainer_server.config import TrainerConfig
from trainer_server.conflicts import conflicts
from trainer_server.data.feedback import FeedbackPool, FeedbackReceipt, FeedbackReport
from trainer_server.data.sources import load_sources
from trainer_server.replies import RanksOffer
from trainer_server.run import Run

logger = logging.getLogger(__name__)
_RECENT_ROWS = 100
# A step that kills the process, for want of memory say, would otherwise be tried forever.
_MAX_STARTS_AT_ONE_STEP = 6


class PolicyTrainerConfig(TrainerConfig):
    def conflicts(self, servers: Mapping[str, ServerConfig]) -> Iterator[tuple[KeyPath, str]]:
        return conflicts(self, servers)

    def declared_capabilities(self) -> set[Capability]:
        return {Capability.SERVES_EDITORS} if self.feedback else set()


@dataclass(frozen=True)
class _Ending:
    state: Literal["done", "stopped", "failed"]
    error: ErrorDetail | None = None


class PolicyTrainer(Server):
    kind = "trainer_server"
    config: PolicyTrainerConfig

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        config = self.config
        self._starts = self.context.state_dir / "starts"
        # Where each earlier process of this launch began. Only the first one may overwrite.
        earlier = self._starts.read_text().split() if self._starts.exists() else []
        async with contextlib.aclosing(self.context.connect()) as mesh:
            sources = await load_sources(config, self.context, mesh)
            afresh = config.check or (config.overwrite and not earlier)
            self.run = Run(config, sources, self.context, mesh, afresh=afresh)
            self._ending: _Ending | None = None
            self._training = asyncio.create_task(self._train(earlier.count(self._start_mark)))
            supervisor = asyncio.create_task(self._see_to_the_end())
            try:
                yield
            finally:
                for task in (supervisor, self._training):
                    task.cancel()
                self.run.close()
                self.run.folder.close()

    @property
    def _start_mark(self) -> str:
        """A step that is too large for some ranks may suit more."""
        return f"{self.run.step}/{self.config.ranks * self.config.nodes}"

    def routes(self) -> list[Route]:
        reporters = Audience.EDITORS if self.config.feedback else Audience.MESH
        return [
            Route("GET", "/status", self.status, limited=False),
            Route("POST", "/pause", self.pause),
            Route("POST", "/resume", self.resume),
            Route("POST", "/checkpoint", self.checkpoint),
            Route("POST", "/stop", self.stop),
            Route("GET", "/load", self.report_load, limited=False),
            Route("POST", "/drain", self.drain),
            Route("DELETE", "/drain", self.cancel_drain),
            Route("POST", "/feedback", self.take_feedback, audience=reporters),
            Route("POST", "/api/training/submit", self.take_feedback, audience=reporters, summary="RLinf's /feedback"),
            Route("GET", "/ranks", self.offer_ranks, limited=False),
        ]

    def gauges(self) -> dict[str, float]:
        pool = self.run.pool
        waiting = {"reports_waiting": pool.waiting} if isinstance(pool, FeedbackPool) else {}
        return {"step": self.run.step, "groups_running": pool.running, **waiting}

    async def _train(self, earlier_starts: int) -> None:
        run = self.run
        if run.is_finished:
            early = "" if run.step == self.config.max_steps else " before it stopped early"
            logger.info("nothing to do: all %d steps are done%s", run.step, early)
            return
        if earlier_starts >= _MAX_STARTS_AT_ONE_STEP:
            raise RunError(f"the trainer has died {earlier_starts} times without a new checkpoint; it may lack memory")
        await run.load()
        self._starts.parent.mkdir(parents=True, exist_ok=True)
        with self._starts.open("a") as file:
            file.write(f"{self._start_mark}\n")
        await (loop.check if self.config.check else loop.train)(run)

    async def _see_to_the_end(self) -> None:
        await asyncio.wait([self._training])
        self.run.pool.close()
        ending = _Ending("stopped" if self._training.cancelled() else "done")
        if not self._training.cancelled() and (error := self._training.exception()):
            expected = isinstance(error, UsageError | RunError | MeshError | OSError)
            message = self.context.scrub(str(error) if expected else f"{type(error).__name__}: {error}")
            logger.error("%s", message, exc_info=None if expected else error)
            kind = ErrorType.BAD_CONFIG if isinstance(error, UsageError) else ErrorType.RUN_BROKE
            detail = ErrorDetail.model_validate(MeshError(kind, message, server=self.context.key).to_json())
            ending = _Ending("failed", detail)
            try:
                await self.run.checkpoint()
            except Exception as failure:
                logger.warning("the last step could not be saved: %s", failure)
        await self.run.end()
        self._ending = ending

    async def status(self) -> TrainerStatus:
        """The state, the step and the latest metrics."""
        run = self.run
        checkpoints = run.folder.checkpoints()
        best = run.best if checkpoints else None
        return TrainerStatus(
            state=self._ending.state if self._ending else run.phase,
            step=run.step,
            groups_running=run.pool.running,
            reports_waiting=run.pool.waiting if isinstance(run.pool, FeedbackPool) else None,
            max_steps=1 if self.config.check else self.config.max_steps,
            folder=str(run.folder.path),
            checkpoint=str(checkpoints[-1]) if checkpoints else None,
            best_checkpoint=str(run.folder.checkpointer.path_of(best.step)) if best else None,
            metrics=run.folder.rows[-_RECENT_ROWS:],
            error=self._ending.error if self._ending else None,
        )

    async def take_feedback(self, report: FeedbackReport) -> FeedbackReceipt:
        """Report on a completion of the policy."""
        if not isinstance(self.run.pool, FeedbackPool):
            message = f"this trainer learns from rollouts; for reports, set +{self.context.key}.feedback=true"
            raise MeshError(ErrorType.NO_FEEDBACK, message)
        return await self.run.pool.take(report)

    async def offer_ranks(self) -> RanksOffer:
        """What `python -m trainer_server.node` asks for."""
        return RanksOffer(nodes=self.config.nodes, ended=bool(self._ending), invitation=self.run.ranks.invitation)

    async def report_load(self) -> LoadReport:
        """Where the time of the latest steps went, for a placement that follows the load."""
        run = self.run
        return LoadReport(
            max_staleness=self.config.max_staleness,
            steps=list(run.meter.steps),
            warm_up_seconds=run.meter.warm_up_seconds,
            drain_step=run.drain.earliest_step(run.step) if run.unpaused.is_set() else None,
            is_draining=run.drain.step is not None,
        )

    async def drain(self) -> TrainerStatus:
        """Start no rollout that would outlive the next checkpoint that allows this, and wait there as `drained`."""
        if self.run.unpaused.is_set():
            self.run.drain.begin(self.run.step)
        return await self.status()

    async def cancel_drain(self) -> TrainerStatus:
        """Go on as before."""
        self.run.drain.cancel()
        return await self.status()

    async def pause(self) -> TrainerStatus:
        """Begin no further step."""
        self.run.unpaused.clear()
        # The trainer that a move starts would know nothing of the pause.
        self.run.drain.cancel()
        return await self.status()

    async def resume(self) -> TrainerStatus:
        """Go on after a pause."""
        self.run.unpaused.set()
        return await self.status()

    # Both are shielded, because a caller that hangs up must not let the next step begin during the save.
    async def checkpoint(self) -> TrainerStatus:
        """Save the last finished step."""
        await asyncio.shield(self.run.checkpoint())
        return await self.status()

    async def stop(self) -> TrainerStatus:
        """Save the last finished step, and end the run."""
        await asyncio.shield(self.run.checkpoint(then=self._training.cancel))
        return await self.status()
