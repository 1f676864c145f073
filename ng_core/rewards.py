"""A reward from its named parts, and what can be said of a mean reward when some rollouts have none. No I/O."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from ng_core.protocol.errors import did_you_mean


def checked_parts(rewards: object) -> dict[str, float]:
    """Return a verdict's `rewards` as plain numbers, or raise ValueError."""
    if not (isinstance(rewards, Mapping) and rewards and all(isinstance(name, str) and name for name in rewards)):
        raise ValueError('rewards must map one or more names to numbers, as in {"correct": 1, "format": 0.5}')
    return {name: _checked_part(name, value) for name, value in rewards.items()}


def weighted_reward(parts: Mapping[str, float], weights: Mapping[str, float]) -> float:
    """Return the weighted sum, or raise ValueError. A part without a weight counts once."""
    for name in weights:
        if name not in parts:
            raise ValueError(
                f"reward_weights has a weight for '{name}', but the verdict's rewards are {', '.join(parts)}"
                f"{did_you_mean(name, parts)}"
            )
    with contextlib.suppress(OverflowError, ValueError):
        reward = math.fsum(weights.get(name, 1.0) * value for name, value in parts.items())
        if math.isfinite(reward):
            return reward
    raise ValueError("the weighted sum of the rewards is not a finite number")


def _checked_part(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, OverflowError):
        if math.isfinite(value):
            return float(value)
    raise ValueError(f"rewards['{name}'] must be a finite number, not {value!r:.60}")


def mean_range(total: float, scored: int, lowest: float, highest: float, failed: int) -> tuple[float, float]:
    """The least and the most that the mean could be if the failed rollouts had been scored.

    What fails may depend on the answer, so they can't be taken to be like the others. Each could have had any reward
    from 0 to 1, or as far beyond those as the scored ones go.
    """
    count = scored + failed
    return (total + failed * min(0, lowest)) / count, (total + failed * max(1, highest)) / count
