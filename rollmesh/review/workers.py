"""Review the rollouts that are still missing, many at once, and save each outcome as it arrives."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from functools import partial

from ng_core.client.runner import Runner
from ng_core.config.settings import Settings
from ng_core.jsontext import Json
from ng_core.logs import ThrottledLog
from ng_core.protocol.errors import MeshError, ResumableError, UsageError
from ng_core.protocol.rows import keep_aside
from ng_core.protocol.usage import Usage
from rollmesh.collect.display import Display
from rollmesh.collect.held_scores import HeldScores
from rollmesh.collect.spending import Spending, can_afford
from rollmesh.collect.tally import Tally
from rollmesh.review.files import KEY, ReviewFiles
from rollmesh.review.reviewer import Reviewer
from rollmesh.review.source import StepFile
from rollmesh.tuning import raise_open_file_limit, within_open_file_limit

_TICK_SECONDS = 0.5
_IDENTITY = ("source", "_ng_task_index", "_ng_rollout_index")


class Workers:
    def __init__(
        self,
        reviewer: Reviewer,
        keys: dict[StepFile, list[str]],
        files: ReviewFiles,
        spending: Spending,
        settings: Settings,
        display: Display,
    ) -> None:
        self._reviewer = reviewer
        self._keys = keys
        self._files = files
        self._spending = spending
        self._settings = settings
        self._display = display
        self._log = ThrottledLog(logging.getLogger(__name__))
        self.failures: list[Json] = []
        # The tally is for showing progress. Each rollout is a task of its own there.
        in_order = [key for of_file in keys.values() for key in of_file]
        self._places = {key: (place, 0) for place, key in enumerate(in_order)}
        self._tally = Tally(len(in_order), 1)
        if files.offsets:
            for row in files.rows(in_order):
                self._count(row)
        self._running = 0
        self._finished = 0
        self._failures_in_a_row = 0
        self._stop: str | None = None
        self._one_finished = asyncio.Event()

    def counts(self) -> Json:
        return {"expected": self._tally.expected, "reviewed": self._tally.scored, "failed": len(self.failures)}

    async def prepare(self, runner: Runner) -> None:
        self._runner = runner
        await self._count_spending()
        self._cost_at_start = self._spending.known_cost()
        if self._settings.max_cost and (unpriced := self._spending.unpriced()):
            raise UsageError(f"max_cost needs the prices of {unpriced[0]}: set its prices.input and prices.output")

    async def run(self, held: HeldScores, save_spending: Callable[[], None]) -> None:
        self._held = held
        raise_open_file_limit()
        try:
            with self._display.progress(self._tally) as redraw:
                async with asyncio.TaskGroup() as tasks:
                    ticker = tasks.create_task(self._tick_forever(redraw, save_spending))
                    releaser = tasks.create_task(held.release_forever())
                    await self._start_all(tasks)
                    while self._running:
                        await self._next_finish()
                    ticker.cancel()
                    releaser.cancel()
                if held.awaits_check:
                    await held.release()
                redraw(self._spending.total())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            await held.release_if_quick()
            await self._count_spending()
        if self._stop:
            raise ResumableError(self._stop)

    def _missing(self) -> Iterator[tuple[StepFile, str, Json]]:
        for file, keys in self._keys.items():
            if missing := {key for key in keys if key not in self._files.offsets}:
                yield from ((file, key, record) for key, record in file.rollouts(self._settings) if key in missing)

    async def _start_all(self, tasks: asyncio.TaskGroup) -> None:
        missing = self._tally.expected - self._tally.scored
        at_once = within_open_file_limit(min(self._settings.num_samples_in_parallel, missing))
        for file, key, record in self._missing():
            while self._running >= at_once:
                await self._next_finish()
            if self._settings.max_cost:
                await self._wait_for_budget(self._settings.max_cost)
            if self._stop:
                return
            self._running += 1
            tasks.create_task(self._review(file, key, record))

    async def _review(self, file: StepFile, key: str, record: Json) -> None:
        place = {"step": file.step, "split": file.split} if file.split else {}
        identity = {name: record[name] for name in _IDENTITY if name in record}
        try:
            row = await self._reviewer.review(self._runner, record)
        except MeshError as error:
            self._failed(error, place | identity | {KEY: key})
        else:
            for name in sorted(row.keys() & place.keys()):
                keep_aside(row, name)
            self._held.add(partial(self._save, row | place | {KEY: key}))
            self._failures_in_a_row = 0
            self._finished += 1
        self._running -= 1
        self._one_finished.set()

    def _save(self, row: Json) -> None:
        self._files.add(row)
        self._count(row)

    def _count(self, row: Json) -> None:
        self._tally.add_score(self._places[row[KEY]], {"reward": row["reward"]})

    def _failed(self, error: MeshError, identity: Json) -> None:
        error.message = self._display.log_sink.scrub(error.message)
        failure = identity | {"error": error.to_json()}
        self.failures.append(failure)
        self._tally.add_failure(self._places[identity[KEY]], failure)
        if error.ends_the_run:
            raise ResumableError(f"stopped early: {error}")
        self._log.warning(f"{error.server} {error.type}", f"a rollout could not be reviewed: {error}")
        # Rollouts that always fail come first when a review resumes, and must not keep it from going on.
        is_outage = error.retryable or not (self._tally.scored or self._finished)
        self._failures_in_a_row += is_outage
        if self._failures_in_a_row >= self._settings.max_consecutive_failures and not self._stop:
            count = f"{self._failures_in_a_row} failures in a row (max_consecutive_failures)"
            self._stop = f"stopped early after {count}: {error}"

    async def _wait_for_budget(self, max_cost: float) -> None:
        while not self._stop:
            finished = self._finished
            await self._count_spending()
            cost = self._spending.known_cost()
            # One that finished while we asked may not be in the count yet.
            uncounted = self._running + self._finished - finished
            if reason := self._spending.why_to_stop(max_cost):
                self._stop = reason
            elif can_afford(max_cost - cost, cost - self._cost_at_start, finished, uncounted):
                return
            elif finished == self._finished and self._running:
                await self._next_finish()

    async def _next_finish(self) -> None:
        self._one_finished.clear()
        await self._one_finished.wait()

    async def _count_spending(self) -> None:
        await self._spending.refresh(self._runner.mesh, self._runner.run_id)

    async def _tick_forever(self, redraw: Callable[[Usage], None], save_spending: Callable[[], None]) -> None:
        while True:
            spent = self._spending.total()
            redraw(spent)
            # Saved as it goes, so that what a killed review had spent still counts.
            if spent.calls:
                save_spending()
            await asyncio.sleep(_TICK_SECONDS)
            await self._count_spending()
