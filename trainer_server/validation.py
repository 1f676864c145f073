"""One validation. Its memory does not grow with the size of the rows: only those in flight are held whole."""

import tempfile
from collections.abc import Iterable, Iterator

from ng_core.background import together
from ng_core.jsontext import Json, dumps, loads
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.rows import metrics_in
from trainer_server.config import TrainerConfig
from trainer_server.data.rollouts import Outcome, Rollouts
from trainer_server.data.sources import TaskSource


class Validation:
    def __init__(self, sources: Iterable[TaskSource], rollouts: Rollouts, config: TrainerConfig) -> None:
        self._sources = list(sources)
        self._rollouts = rollouts
        self._config = config
        # Their rows have only what the metrics need.
        self.outcomes: list[Outcome] = []
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        # Where the rows of each task stand in the spool, by the task's place.
        self._offsets: dict[int, int] = {}

    async def run(self) -> None:
        tasks = enumerate((source, task) for source in self._sources for task in range(len(source.validation)))

        async def work() -> None:
            for place, (source, task) in tasks:
                outcome = await self._rollouts.of_task(source, task, source.config.validation_repeats, None)
                if self._config.save_episodes:
                    self._offsets[place] = self._spool.tell()
                    self._spool.write(dumps(outcome.rows) + b"\n")
                outcome.rows = [_figures_of(row) for row in outcome.rows]
                self.outcomes.append(outcome)

        count = sum(len(source.validation) for source in self._sources)
        await together(work() for _ in range(min(count, self._config.num_samples_in_parallel)))

    def count_unreadable_rows(self) -> None:
        for source in self._sources:
            for problem in source.unreadable:
                outcome = Outcome(source, agent=source.agent)
                for _ in range(source.config.validation_repeats):
                    place = {"source": source.name, "validation": True}
                    self._rollouts.note_failure(MeshError(ErrorType.INVALID_ROW, problem), outcome, place)
                self.outcomes.append(outcome)

    def rows_to_save(self) -> Iterator[Json]:
        """Yield all of them in the order of their tasks, because a part would give another mean than the metrics."""
        for place in sorted(self._offsets):
            yield from self._rows_at(place)

    def close(self) -> None:
        self._spool.close()

    def _rows_at(self, place: int) -> list[Json]:
        self._spool.seek(self._offsets[place])
        return list(loads(self._spool.readline()))


def _figures_of(row: Json) -> Json:
    return {"reward": row["reward"], "termination": row.get("termination"), "metrics": metrics_in(row)}
