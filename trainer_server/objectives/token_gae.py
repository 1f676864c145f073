"""Generalised advantage estimation over the tokens that a language model has sampled. No I/O."""

import math
from dataclasses import replace
from statistics import fmean

from trainer_server.data.batching import TrainingSample
from trainer_server.measures import Total

_EPSILON = 1e-6


def gae(returns: list[float], values: list[float], decay: float) -> list[float]:
    """`returns` has each token's return, so a reward stands wherever that drops. Only turns are discounted."""
    advantages = []
    advantage = 0.0
    next_error = 0.0
    for whole_return, value in zip(reversed(returns), reversed(values), strict=True):
        error = whole_return - value
        # The first two terms are the reward, plus the next token's value, less this one's.
        advantage = error - next_error + decay * advantage
        next_error = error
        advantages.append(advantage)
    return advantages[::-1]


def with_gae(
    mini_batches: list[list[TrainingSample]], values: dict[TrainingSample, list[float]], decay: float
) -> tuple[list[list[TrainingSample]], dict[str, Total]]:
    """The samples come with their returns as advantages. They get whitened estimates, and the values' targets."""
    estimates = {sample: gae(sample.advantages, own, decay) for sample, own in values.items()}
    every = [advantage for advantages in estimates.values() for advantage in advantages]
    mean = fmean(every)
    scale = math.sqrt(fmean((advantage - mean) ** 2 for advantage in every)) + _EPSILON

    def estimated(sample: TrainingSample) -> TrainingSample:
        targets = [advantage + value for advantage, value in zip(estimates[sample], values[sample], strict=True)]
        whitened = [(advantage - mean) / scale for advantage in estimates[sample]]
        return replace(sample, advantages=whitened, value_targets=targets)

    metrics = {
        "value_loss": Total(sum(advantage**2 for advantage in every), len(every)),
        "value_mean": Total(sum(map(sum, values.values())), len(every)),
    }
    return [list(map(estimated, samples)) for samples in mini_batches], metrics
