"""Means and differences with their standard errors, clustered by task. No I/O.

The rollouts of one task are not independent, so each task counts as one observation.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

# The 97.5th percentiles of the normal distribution, and of Student's t for 1 to 4 degrees of freedom.
_NORMAL_QUANTILE = 1.959964
_T_QUANTILES = (12.706205, 4.302653, 3.182446, 2.776445)


@dataclass(slots=True)
class ClusteredMean:
    """The mean over rollouts, built up task by task in constant memory."""

    tasks: int = 0
    count: int = 0
    _total: float = 0.0
    # Welford's sums over the tasks' means, each weighted by the square of its count.
    _weight: int = 0
    _centre: float = 0.0
    _squares: float = 0.0

    def add_task(self, count: int, total: float, times: int = 1) -> None:
        """Add all of a task's values at once, as their count and their sum. `times` adds that many such tasks."""
        self.tasks += times
        self.count += times * count
        self._total += times * total
        task_mean = total / count
        weight = times * count * count
        self._weight += weight
        deviation = task_mean - self._centre
        self._centre += deviation * (weight / self._weight)
        self._squares += weight * deviation * (task_mean - self._centre)

    @property
    def mean(self) -> float:
        return self._total / self.count

    @property
    def stderr(self) -> float | None:
        """The error is unknown with fewer than two tasks."""
        if self.tasks < 2:
            return None
        offset = self._centre - self.mean
        squared_residuals = max(0.0, self._squares + self._weight * offset * offset)
        return math.sqrt(squared_residuals * self.tasks / (self.tasks - 1)) / self.count


class PairedDifference(NamedTuple):
    """B less A, over the tasks that both have. Each task has the same weight, however many rollouts it has."""

    tasks: int
    mean_a: float
    mean_b: float
    difference: float
    stderr: float | None

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval is that of a paired t-test."""
        if self.stderr is None:
            return None
        margin = _t_quantile(self.tasks - 1) * self.stderr
        return self.difference - margin, self.difference + margin


def clustered_mean(values_by_task: Iterable[Sequence[float]]) -> ClusteredMean:
    """Return the mean of all the values. A task without any is passed over."""
    mean = ClusteredMean()
    for values in filter(None, values_by_task):
        mean.add_task(len(values), math.fsum(values))
    return mean


def paired_difference(means_a: Sequence[float], means_b: Sequence[float]) -> PairedDifference:
    """Compare two runs, given each task's mean in both, in the same order. There must be at least one task."""
    changes = clustered_mean([b - a] for a, b in zip(means_a, means_b, strict=True))
    return PairedDifference(changes.tasks, fmean(means_a), fmean(means_b), changes.mean, changes.stderr)


def _t_quantile(degrees: int) -> float:
    """Past the table, this is Abramowitz and Stegun's series 26.7.5, which is then right to 0.02%."""
    if degrees <= len(_T_QUANTILES):
        return _T_QUANTILES[degrees - 1]
    z = _NORMAL_QUANTILE
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return math.fsum(term / degrees**power for power, term in enumerate(terms))
