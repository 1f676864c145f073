"""Rewards to advantages. Pure functions of a whole batch, indexed by group, trajectory and turn."""

import math
from collections.abc import Callable
from functools import partial
from statistics import fmean

Table = list[list[list[float]]]
# Takes each turn's return and its number of tokens, and gives each turn's advantage.
Estimator = Callable[[Table, list[list[list[int]]]], Table]

_EPSILON = 1e-6
# No estimator of this kind: it needs values, so it is computed where those are known.
GAE = "gae"


def discounted(rewards: list[float], discount: float) -> list[float]:
    returns = list(rewards)
    for turn in reversed(range(len(returns) - 1)):
        returns[turn] += discount * returns[turn + 1]
    return returns


def grpo(returns: Table, tokens: object, *, use_std: bool = True) -> Table:
    """Less the group's mean, over its sample standard deviation. Trajectories weigh the same, however many turns."""

    def of_group(group: list[list[float]]) -> list[list[float]]:
        mean = fmean(map(fmean, group))
        squares = sum(fmean((value - mean) ** 2 for value in turns) for turns in group)
        scale = math.sqrt(squares / (len(group) - 1)) + _EPSILON if use_std else 1
        return [[(value - mean) / scale for value in turns] for turns in group]

    return [_zeros(group) if _is_flat(group) else of_group(group) for group in returns]


def rloo(returns: Table, tokens: object) -> Table:
    """Less the mean of the group's other trajectories."""

    def of_group(group: list[list[float]]) -> list[list[float]]:
        total = sum(map(fmean, group))
        return [[value - (total - fmean(turns)) / (len(group) - 1) for value in turns] for turns in group]

    return [_zeros(group) if _is_flat(group) else of_group(group) for group in returns]


def reinforce_plus_plus(returns: Table, tokens: list[list[list[int]]], *, baseline: bool = False) -> Table:
    """Whitened over all tokens of the batch; with `baseline`, less the group's mean first."""
    table = grpo(returns, tokens, use_std=False) if baseline else returns
    values = [value for group in table for turns in group for value in turns]
    weights = [count for group in tokens for turns in group for count in turns]
    if len(set(values)) < 2:
        return [_zeros(group) for group in table]
    mean = fmean(values, weights)
    scale = math.sqrt(fmean([(value - mean) ** 2 for value in values], weights)) + _EPSILON
    return [[[(value - mean) / scale for value in turns] for turns in group] for group in table]


def raw(returns: Table, tokens: object) -> Table:
    return returns


def _is_flat(group: list[list[float]]) -> bool:
    """Tested apart, because rounding would leave such a group a tiny advantage where it must have none."""
    values = (value for turns in group for value in turns)
    return len(group) == 1 or all(math.isclose(value, group[0][0], rel_tol=1e-12) for value in values)


def _zeros(group: list[list[float]]) -> list[list[float]]:
    return [[0.0] * len(turns) for turns in group]


ESTIMATORS: dict[str, Estimator] = {
    "grpo": grpo,
    "grpo_no_std": partial(grpo, use_std=False),
    "rloo": rloo,
    "reinforce_plus_plus": reinforce_plus_plus,
    "reinforce_plus_plus_baseline": partial(reinforce_plus_plus, baseline=True),
    "raw": raw,
}
# These compare a trajectory with its group, so a group of one teaches them nothing.
NEED_A_GROUP = frozenset({"grpo", "grpo_no_std", "rloo", "reinforce_plus_plus_baseline"})
