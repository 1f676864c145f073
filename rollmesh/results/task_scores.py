"""One run as a comparison needs it: a few numbers for each task, read in one pass. The rows stay on disk."""

import contextlib
from array import array
from pathlib import Path

from ng_core.config.settings import Settings
from ng_core.jsontext import Json, loads
from ng_core.protocol.errors import UsageError, did_you_mean
from ng_core.protocol.rows import PART_PREFIX, VERDICT_FIELDS, metrics_in
from ng_core.run_outputs import FAILURES, METRICS
from rollmesh.results.held_out import ComparedFile, refuse_partial
from rollmesh.results.names import stem_of
from rollmesh.results.pairing import TaskIdentities, columns_of, digest, index_of, question_of
from rollmesh.results.rows import at, failure_of, number
from rollmesh.results.saved_rollouts import SavedRollouts
from rollmesh.results.slices import MAX_SLICES, Slice, label_of, slice_of, value_of

_NAMES_KEPT = 100


class _AnyRollouts(SavedRollouts):
    """A comparison reads no response, so a robot's rollouts and another system's serve too."""

    def check_fields(self, record: Json) -> None:
        if not failure_of(record) and number(record.get("reward")) is None:
            raise UsageError("its reward is missing or not a finite number")


class TaskScores:
    def __init__(self, file: ComparedFile, metric: str, by: str | None, settings: Settings) -> None:
        self.file = file
        self.identities = TaskIdentities()
        self.slices: list[Slice | None] = []
        # The names of the tasks' columns, for a hint.
        self.column_names: set[str] = set()
        self.scored = 0
        self.without_metric = 0
        self.failed = 0
        self.not_run = 0
        self._metric = metric
        self._by = by
        self._counts = array("q")
        self._sums = array("d")
        # Tasks share these objects, which saves memory.
        self._known_slices: dict[Slice, Slice] = {}
        self._metric_names = {"reward"}
        self._read(settings)
        refuse_partial(file, self.scored)
        if not self.scored:
            raise UsageError(f"{file.path} has no scored rollout")
        if self.without_metric == self.scored:
            hint = did_you_mean(metric, sorted(self._metric_names))
            raise UsageError(f"{file.path} has no metric '{metric}'{hint}")

    def __len__(self) -> int:
        return len(self._counts)

    def mean(self, task: int) -> float | None:
        """Return None if no rollout of the task has the metric."""
        return self._sums[task] / self._counts[task] if self._counts[task] else None

    def _read(self, settings: Settings) -> None:
        positions: dict[int, int] = {}
        with _AnyRollouts(self.file.path, settings) as saved:
            failures = self._saved_failures(settings)
            for _, _, row in saved:
                if failure_of(row):
                    self.failed += 1
                    continue
                self.scored += 1
                if failures:
                    failures.discard(_rollout_key(row))
                task = positions.setdefault(task_key(row), len(positions))
                self._add(task, row)
        self.failed += len(failures)
        if validation := self.file.validation:
            self.failed = validation.get("val_failed", 0)
            self.not_run = validation.get("val_too_long", 0)
        else:
            self.not_run = max(0, self._expected() - self.scored - self.failed)

    def _add(self, task: int, row: Json) -> None:
        found = self._slice_of(row)
        if task == len(self):
            self.identities.add(row)
            self.slices.append(found)
            self._counts.append(0)
            self._sums.append(0.0)
            if self._by and len(self.column_names) < _NAMES_KEPT:
                self.column_names.update(row)
        elif found != self.slices[task]:
            both = " and ".join(label_of(one and value_of(one)) for one in (self.slices[task], found))
            raise UsageError(
                f"{self.file.path}: rollouts of one task have {both} as '{self._by}'. Tasks are compared whole, so "
                "slice by one of their own columns"
            )
        value = self._value_in(row)
        if value is None:
            self.without_metric += 1
        else:
            self._counts[task] += 1
            self._sums[task] += value

    def _slice_of(self, row: Json) -> Slice | None:
        found = slice_of(row, self._by) if self._by else None
        if found is None:
            return None
        if found not in self._known_slices and len(self._known_slices) == MAX_SLICES:
            raise UsageError(f"{self.file.path}: '{self._by}' has more than {MAX_SLICES} different values")
        return self._known_slices.setdefault(found, found)

    def _value_in(self, row: Json) -> float | None:
        if self._metric == "reward":
            return float(row["reward"])
        # A row that does not list its verdict's fields still has them.
        further = row.keys() - columns_of(row).keys()
        metrics = metrics_in({VERDICT_FIELDS: [name for name in further if not name.startswith("_ng_")]} | row)
        if len(self._metric_names) < _NAMES_KEPT:
            self._metric_names.update(metrics)
        return metrics.get(PART_PREFIX + self._metric, metrics.get(self._metric))

    def _saved_failures(self, settings: Settings) -> set[int]:
        """Until a collector ends, this file also has the failures that a later try has made good."""
        path = self._beside(FAILURES)
        if self.file.validation or not path.exists():
            return set()
        with _AnyRollouts(path, settings) as saved:
            return {_rollout_key(row) for _, _, row in saved}

    def _expected(self) -> int:
        with contextlib.suppress(OSError, ValueError):
            return int(number(at(loads(self._beside(METRICS).read_bytes()), "expected")) or 0)
        return 0

    def _beside(self, ending: str) -> Path:
        return self.file.path.with_name(stem_of(self.file.path) + ending)


def task_key(row: Json) -> int:
    """In joined files, different tasks may share an index. Without any index, equal rows are one task."""
    index = index_of(row)
    return digest([row.get("source"), columns_of(row) if index is None else index, question_of(row)])


def _rollout_key(row: Json) -> int:
    return digest([index_of(row), row.get("_ng_rollout_index")])
