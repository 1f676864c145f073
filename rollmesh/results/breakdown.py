"""The mean, count and error of each metric of a collection, in all and for each slice. No I/O."""

import copy
from collections import defaultdict

from ng_core.jsontext import Json
from ng_core.protocol.rows import metrics_in
from ng_core.statistics import ClusteredMean
from rollmesh.results.slices import MAX_SLICES, Slice, slice_of, value_of

# A slice, or None for all rollouts, and a metric's name, or None for the reward.
_Key = tuple[Slice | None, str | None]
# One task's count and sum of each.
_Sums = dict[_Key, tuple[int, float]]


class Breakdown:
    """It holds sums only for the tasks that still lack a rollout, so its memory does not grow with the run."""

    def __init__(self, column: str | None) -> None:
        self._column = column
        self._slices: set[Slice] = set()
        self._unsliced = 0
        self._open_tasks: dict[int, _Sums] = {}
        self._means: dict[_Key, ClusteredMean] = defaultdict(ClusteredMean)

    def add(self, task: int, record: Json, *, completes_task: bool) -> None:
        sums = self._open_tasks.pop(task, {})
        for key, value in self._values_in(record).items():
            count, total = sums.get(key, (0, 0.0))
            sums[key] = (count + 1, total + value)
        if completes_task:
            _add_task(self._means, sums)
        elif sums:
            self._open_tasks[task] = sums

    def summary(self) -> Json:
        """Return the keys that it adds to a collection's summary."""
        means = copy.deepcopy(self._means)
        for sums in self._open_tasks.values():
            _add_task(means, sums)
        metrics: dict[Slice | None, dict[str, ClusteredMean]] = defaultdict(dict)
        for (found, name), mean in means.items():
            if name is not None:
                metrics[found][name] = mean
        summary = _metric_keys(metrics[None])
        if self._column is None:
            return summary
        shown = sorted(self._slices) if len(self._slices) <= MAX_SLICES else []
        groups = [_group(found, means[found, None]) | _metric_keys(metrics[found]) for found in shown]
        by = {"column": self._column, "groups": groups, "without_value": self._unsliced}
        if len(self._slices) > MAX_SLICES:
            by["problem"] = f"'{self._column}' has more than {MAX_SLICES} different values"
        elif self._unsliced and not groups:
            by["problem"] = f"no scored rollout has '{self._column}'"
        return summary | {"by": by}

    def _values_in(self, record: Json) -> dict[_Key, float]:
        metrics = metrics_in(record)
        values: dict[_Key, float] = {(None, name): value for name, value in metrics.items()}
        if self._column is None or len(self._slices) > MAX_SLICES:
            return values
        found = slice_of(record, self._column)
        if found is None:
            self._unsliced += 1
            return values
        self._slices.add(found)
        values[found, None] = record["reward"]
        return values | {(found, name): value for name, value in metrics.items()}


def figures_of(mean: ClusteredMean) -> Json:
    return {"mean": mean.mean, "count": mean.count, "stderr": mean.stderr}


def _add_task(means: dict[_Key, ClusteredMean], sums: _Sums) -> None:
    for key, (count, total) in sums.items():
        means[key].add_task(count, total)


def _group(found: Slice, reward: ClusteredMean) -> Json:
    return {
        "group": value_of(found),
        "tasks": reward.tasks,
        "scored": reward.count,
        "mean_reward": reward.mean,
        "mean_reward_stderr": reward.stderr,
    }


def _metric_keys(metrics: dict[str, ClusteredMean]) -> Json:
    names = sorted(metrics)
    return {
        "metrics": {name: metrics[name].mean for name in names},
        "metric_statistics": {name: figures_of(metrics[name]) for name in names},
    }
