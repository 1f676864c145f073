"""Which rollouts are scored or failed, and the statistics of their rewards. No I/O."""

import math
from array import array
from collections import Counter

from ng_core.jsontext import Json
from ng_core.rewards import mean_range
from ng_core.statistics import ClusteredMean
from rollmesh.results.breakdown import Breakdown, figures_of
from rollmesh.results.rows import PASS

_CAUSES_SHOWN = 10


class Tally:
    """A few bytes for each task and one for each rollout, whatever their size."""

    def __init__(
        self,
        tasks: int,
        repeats: int,
        own_tasks: int | None = None,
        pass_reward: float | None = PASS,
        by: str | None = None,
    ) -> None:
        """One agent's tally of a mixed dataset expects only its `own_tasks`. `pass_reward` may be unchosen."""
        self._pass_reward = pass_reward
        self.tasks = tasks
        self.repeats = repeats
        self.expected = (own_tasks or tasks) * repeats
        self.scored = 0
        self.failures: dict[tuple[int, int], Json] = {}
        self._total = 0.0
        self._lowest = math.inf
        self._highest = -math.inf
        self._is_simulated = False
        self._done = bytearray(tasks * repeats)
        self._counts, self._passes, self._sums = (array(code, [0]) * tasks for code in "IId")
        self._terminations: Counter[str] = Counter()
        self._breakdown = Breakdown(by)

    @property
    def mean_reward(self) -> float | None:
        return self._total / self.scored if self.scored else None

    def is_scored(self, index: tuple[int, int]) -> bool:
        task, repeat = index
        if not (0 <= task < self.tasks and 0 <= repeat < self.repeats):
            raise IndexError(index)
        return bool(self._done[task * self.repeats + repeat])

    def add_score(self, index: tuple[int, int], record: Json) -> None:
        if self.is_scored(index):
            raise ValueError(f"rollout {index} is scored twice")
        task, repeat = index
        reward = record["reward"]
        self._sums[task] += reward
        self._counts[task] += 1
        self._passes[task] += reward >= (PASS if self._pass_reward is None else self._pass_reward)
        self._done[task * self.repeats + repeat] = 1
        self._total += reward
        self._lowest = min(self._lowest, reward)
        self._highest = max(self._highest, reward)
        self._is_simulated |= isinstance(record.get("returns"), list)
        self.scored += 1
        self._terminations[str(record.get("termination"))] += 1
        self._breakdown.add(task, record, completes_task=self._counts[task] == self.repeats)
        self.failures.pop(index, None)

    def add_failure(self, index: tuple[int, int], record: Json) -> bool:
        """Count a failure, unless that rollout has been scored since."""
        if standing := not self.is_scored(index):
            error = record["error"]
            self.failures[index] = {"type": error["type"], "server": error["server"], "message": error["message"][:300]}
        return standing

    def counts(self) -> Json:
        failed = len(self.failures)
        missing = self.expected - self.scored - failed
        counts = {"expected": self.expected, "scored": self.scored, "failed": failed, "missing": missing}
        counts_and_mean: Json = counts | {"mean_reward": self.mean_reward}
        if self.scored and failed:
            bounds = mean_range(self._total, self.scored, self._lowest, self._highest, failed)
            counts_and_mean["mean_reward_range"] = list(bounds)
        return counts_and_mean

    def statistics(self) -> Json:
        pass_at_k = self._pass_at_k()
        return self.counts() | {
            "mean_reward_stderr": self._standard_error(),
            "pass_at_k": {k: estimate.mean for k, estimate in pass_at_k.items()},
            "pass_at_k_statistics": {k: figures_of(estimate) for k, estimate in pass_at_k.items()},
            "terminations": dict(sorted(self._terminations.items())),
            **self._breakdown.summary(),
            "failure_causes": self._causes(),
        }

    def _standard_error(self) -> float | None:
        reward = ClusteredMean()
        for count, total in zip(self._counts, self._sums, strict=True):
            if count:
                reward.add_task(count, total)
        return reward.stderr

    def _pass_at_k(self) -> dict[str, ClusteredMean]:
        """The unbiased estimate, over the tasks that have at least k scored rollouts."""
        if self._pass_reward is None and not self._has_known_pass():
            return {}
        outcomes = Counter(zip(self._counts, self._passes, strict=True))
        estimates: dict[str, ClusteredMean] = {}
        for k in sorted({2**power for power in range(self.repeats.bit_length())} | {self.repeats}):
            for (n, passes), tasks in outcomes.items():
                if n >= k:
                    chance = 1 - math.comb(n - passes, k) / math.comb(n, k)
                    estimates.setdefault(str(k), ClusteredMean()).add_task(1, chance, times=tasks)
        return estimates

    def _has_known_pass(self) -> bool:
        """Whether a reward of 1 can be taken for a pass."""
        may_never_reach_it = 0 < self._highest < PASS
        is_paid_by_the_step = self._is_simulated and self._highest > PASS
        return not (may_never_reach_it or is_paid_by_the_step)

    def _causes(self) -> list[Json]:
        causes: dict[tuple[str, str], Json] = {}
        for _, error in sorted(self.failures.items()):
            causes.setdefault((error["type"], error["server"]), error | {"count": 0})["count"] += 1
        return sorted(causes.values(), key=lambda cause: -cause["count"])[:_CAUSES_SHOWN]
