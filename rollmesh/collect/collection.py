"""One collection: start the rollouts that are missing, and save each outcome as it arrives."""

import asyncio
import logging
import time
import zlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ng_core.client.runner import Runner, kept_episode
from ng_core.datasets.reader import Row
from ng_core.jsontext import Json
from ng_core.logs import ThrottledLog
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, ResumableError, UsageError
from ng_core.protocol.failure import Progress
from ng_core.protocol.rows import keep_aside
from ng_core.protocol.usage import Usage
from rollmesh.collect.display import Display
from rollmesh.collect.files import Index, RunFiles
from rollmesh.collect.held_scores import HeldScores
from rollmesh.collect.plan import FORMAT_VERSION, Plan
from rollmesh.collect.spending import Spending, can_afford
from rollmesh.collect.tally import Tally
from rollmesh.tuning import within_open_file_limit

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

_TICK_SECONDS = 0.5
_NO_TIME = {"seconds": 0.0, "rollout_seconds": 0.0, "rollouts_timed": 0}


class Collection:
    only_verifies = False

    def __init__(self, plan: Plan, files: RunFiles, display: Display, *, resuming: bool) -> None:
        self.plan = plan
        self.files = files
        self.display = display
        self.settings = plan.settings
        self.tally = Tally(plan.tasks, plan.repeats, pass_reward=plan.settings.pass_reward, by=plan.settings.by)
        # With one agent there is nothing to keep apart.
        self._by_agent = {
            key: Tally(plan.tasks, plan.repeats, n, plan.settings.pass_reward)
            for key, n in plan.tasks_by_agent.items()
            if plan.router
        }
        saved = files.saved_metrics() if resuming else {}
        if resuming:
            files.load(self._count_score, self._count_failure)
        models = [key for key, server in plan.servers.items() if server.server_type == "responses_api_models"]
        self.spending = Spending(models, saved.get("models", {}))
        self.times = _NO_TIME | saved.get("times", {})
        self._agent_times = {
            key: _NO_TIME | saved.get("agents", {}).get(key, {}).get("times", {}) for key in plan.tasks_by_agent
        }
        self._overrides = plan.overrides
        self._log = ThrottledLog(logging.getLogger(__name__))
        self._running = self._failures_in_a_row = 0
        # Scored rollouts that called the model. Only they show what one costs.
        self._finished = 0
        self._stop: str | None = None
        self._one_finished = asyncio.Event()

    async def prepare(self, mesh: "Mesh") -> None:
        self.runner = Runner(mesh, self.settings.max_attempts)
        await self._count_spending()
        self._cost_at_start = self.spending.known_cost()
        if self.settings.max_cost and (unpriced := self.spending.unpriced()):
            raise UsageError(f"max_cost needs the prices of {unpriced[0]}: set its prices.input and prices.output")

    async def run(self, held: HeldScores) -> None:
        self._held = held
        started = time.monotonic()
        seconds_before = self.times["seconds"]
        missing = self.tally.expected - self.tally.scored
        self._at_once = within_open_file_limit(min(self.settings.num_samples_in_parallel, missing))

        def update_time() -> None:
            self.times["seconds"] = seconds_before + time.monotonic() - started

        try:
            with self.display.progress(self.tally) as redraw:
                async with asyncio.TaskGroup() as rollouts:
                    ticker = rollouts.create_task(self._tick_forever(redraw, update_time))
                    releaser = rollouts.create_task(held.release_forever())
                    stop = await self._start_all(rollouts)
                    while self._running:
                        await self._next_finish()
                    ticker.cancel()
                    releaser.cancel()
                if held.awaits_check:
                    await held.release()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            await held.release_if_quick()
            update_time()
            await self._count_spending()
        if stop:
            raise ResumableError(stop)

    def metrics(self, *, complete: bool = True) -> Json:
        """The full statistics take a pass over all tasks, so they wait for the end."""

        def summed(tally: Tally, times: Json) -> Json:
            mean = times["rollout_seconds"] / times["rollouts_timed"] if times["rollouts_timed"] else None
            times = times | {"seconds": self.times["seconds"], "mean_rollout_seconds": mean}
            return (tally.statistics() if complete else tally.counts()) | {"times": times}

        whole = summed(self.tally, self.times)
        agents = {key: summed(tally, self._agent_times[key]) for key, tally in sorted(self._by_agent.items())}
        models = {key: usage.to_json() for key, usage in self.spending.by_model().items()}
        return {
            "format_version": FORMAT_VERSION,
            **whole,
            "agents": agents or {self.plan.agent: whole},
            "models": models,
        }

    async def _start_all(self, rollouts: asyncio.TaskGroup) -> str | None:
        """Start every rollout that is not scored, or say why not."""
        for task, row in self.plan.rows():
            if task % 256 == 0:
                await asyncio.sleep(0)  # A long stretch of finished rows must not stall the loop.
            for repeat in range(self.plan.repeats):
                if self._is_settled((task, repeat), row):
                    continue
                if row.data is None:
                    self._failed((task, repeat), row, MeshError(ErrorType.INVALID_ROW, row.error or ""))
                    continue
                while self._running >= self._at_once:
                    await self._next_finish()
                if self._stop:
                    return self._stop
                if self.settings.max_cost and (reason := await self._wait_for_budget(self.settings.max_cost)):
                    return reason
                self._running += 1
                rollouts.create_task(self._roll_out((task, repeat), row, row.data))
        return None

    def _is_settled(self, index: Index, row: Row) -> bool:
        return self.tally.is_scored(index)

    def _kept(self, index: Index, earlier_failure: Json | None) -> Progress | None:
        """The finished episode of a rollout that only needs verifying."""
        return kept_episode(earlier_failure) if earlier_failure else None

    async def _roll_out(self, index: Index, row: Row, data: Json) -> None:
        started = time.monotonic()
        earlier = self.files.failure(index)
        data = data | {"responses_create_params": data["responses_create_params"] | self._overrides}
        seed = None if self.settings.seed is None else zlib.crc32(repr((self.settings.seed, *index)).encode())
        kept = self._kept(index, earlier)
        agent = self.plan.agent_for(row) or ""
        try:
            result = await self.runner.run(
                self.plan.agent if self.plan.agent in self.plan.servers else agent, data, seed=seed, kept=kept
            )
        except MeshError as error:
            self._failed(index, row, error)
            self._stop_if_hopeless(error, failed_before=earlier is not None)
        else:
            self._held.add(partial(self._scored, index, row, data | result))
            for times in (self.times, self._agent_times[agent]):
                times["rollout_seconds"] += time.monotonic() - started
                times["rollouts_timed"] += 1
            self._failures_in_a_row = 0
            self._finished += kept is None or self.only_verifies
        self._running -= 1
        self._one_finished.set()

    def _scored(self, index: Index, row: Row, record: Json) -> None:
        identity = self._identity(index, row)
        if record.get("agent_ref") not in (None, identity["agent_ref"]):
            keep_aside(record, "agent_ref")
        record.setdefault("termination", "unknown")  # A foreign agent does not say.
        record |= identity
        self.files.add_rollout(record)
        self._count_score(index, record)

    def _failed(self, index: Index, row: Row, error: MeshError) -> None:
        error.message = self.display.log_sink.scrub(error.message)
        episode = error.further_fields()
        failure = self._identity(index, row) | {"line": row.line, "error": error.to_json()}
        record = failure | episode
        self.files.add_failure(record)
        if kept_episode(episode):
            # Its tools may have read the changed file, so the response must not be scored later.
            self._held.if_changed(partial(self.files.add_failure, failure))
        self._count_failure(index, record)
        self._log.warning(f"{error.server} {error.type}", f"line {row.line} failed: {error}")

    def _identity(self, index: Index, row: Row) -> Json:
        agent = {"type": "responses_api_agents", "name": self.plan.agent_for(row) or self.plan.agent}
        return {"agent_ref": agent, "_ng_task_index": index[0], "_ng_rollout_index": index[1]}

    def _count_score(self, index: Index, record: Json) -> None:
        self.tally.add_score(index, record)
        if self._by_agent:
            self._by_agent[record["agent_ref"]["name"]].add_score(index, record)

    def _count_failure(self, index: Index, record: Json) -> bool:
        if self._by_agent and (own := self._by_agent.get(record["agent_ref"]["name"])):
            own.add_failure(index, record)
        return self.tally.add_failure(index, record)

    def _stop_if_hopeless(self, error: MeshError, *, failed_before: bool) -> None:
        if error.ends_the_run:
            raise ResumableError(f"stopped early: {error}")
        outage = error.retryable or error.type.startswith("upstream_")
        # Rows that always fail come first in a resumed run, and must not keep it from going on.
        self._failures_in_a_row += not failed_before and (outage or not (self.tally.scored or self._held.has_scores))
        if self._failures_in_a_row >= self.settings.max_consecutive_failures and not self._stop:
            count = f"{self._failures_in_a_row} failures in a row (max_consecutive_failures)"
            self._stop = f"stopped early after {count}: {error}"

    async def _wait_for_budget(self, max_cost: float) -> str | None:
        while True:
            finished = self._finished
            await self._count_spending()
            cost = self.spending.known_cost()
            if self._stop:
                return self._stop
            if reason := self.spending.why_to_stop(max_cost):
                return reason
            # One that finished while we asked may not be in the count yet.
            uncounted = self._running + self._finished - finished
            if can_afford(max_cost - cost, cost - self._cost_at_start, finished, uncounted):
                return None
            if finished == self._finished and self._running:
                await self._next_finish()

    async def _next_finish(self) -> None:
        self._one_finished.clear()
        await self._one_finished.wait()

    async def _count_spending(self) -> None:
        await self.spending.refresh(self.runner.mesh, self.runner.run_id)

    async def _tick_forever(self, redraw: Callable[[Usage], None], update_time: Callable[[], None]) -> None:
        while True:
            redraw(self.spending.total())
            await asyncio.sleep(_TICK_SECONDS)
            await self._count_spending()
            # Saved as it goes, so that what a killed collector had spent still counts.
            update_time()
            self.files.save_metrics(self.metrics(complete=False))
