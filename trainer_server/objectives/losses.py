"""Losses of single tokens. Pure functions of tensors with one entry a token; the objective weighs and sums them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# Takes the log-probs under the weights being trained, under those at the step's start, and the sampler's;
# then the advantages.
TokenLoss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# Keeps exp() finite. A ratio of e^20 is far outside any clip.
_MAX_LOG_RATIO = 20


@dataclass(frozen=True)
class Clip:
    low: float
    high: float
    dual: float | None


def ppo(logprobs: Tensor, start: Tensor, sampler: Tensor, advantages: Tensor, *, clip: Clip) -> Tensor:
    return _clipped(_ratio(logprobs, sampler), advantages, clip)


def decoupled_ppo(
    logprobs: Tensor, start: Tensor, sampler: Tensor, advantages: Tensor, *, clip: Clip, cap: float, drop: bool
) -> Tensor:
    """Clip against the step's starting weights, and weigh by how far those have moved from the sampler's."""
    return importance(start, sampler, cap=cap, drop=drop) * ppo(logprobs, start, start, advantages, clip=clip)


def importance(start: Tensor, sampler: Tensor, *, cap: float, drop: bool) -> Tensor:
    weight = _ratio(start, sampler)
    return weight * (weight <= cap) if drop else weight.clamp(max=cap)


def sequence_ratio(logprobs: Tensor, start: Tensor, lengths: list[int]) -> Tensor:
    """Give each token the geometric mean of its sequence's ratios, with the gradient of its own log-prob alone.

    That is GSPO's gradient where a sequence has one advantage, and lets each turn have its own.
    """
    log_ratios = (logprobs.detach() - start).split(lengths)
    means = torch.cat([part.mean().expand(len(part)) for part in log_ratios])
    return _ratio(means, logprobs.detach() - logprobs)


def gspo(logprobs: Tensor, start: Tensor, advantages: Tensor, lengths: list[int], *, clip: Clip) -> Tensor:
    return _clipped(sequence_ratio(logprobs, start, lengths), advantages, clip)


def cispo(logprobs: Tensor, start: Tensor, sampler: Tensor, advantages: Tensor, *, clip: Clip) -> Tensor:
    """Cap the ratio as a weight, so that even a token that has moved far keeps its gradient."""
    return -_ratio(logprobs.detach(), sampler).clamp(max=1 + clip.high) * advantages * logprobs


def kl(logprobs: Tensor, reference: Tensor, estimator: str) -> Tensor:
    difference = logprobs - reference
    if estimator == "k1":
        # Its own gradient does not depend on the reference. That of k2 is the true one in expectation.
        return difference.detach() * (1 + difference - difference.detach())
    return difference**2 / 2 if estimator == "k2" else _ratio(reference, logprobs) + difference - 1


def _clipped(ratio: Tensor, advantages: Tensor, clip: Clip) -> Tensor:
    loss = (-advantages * ratio).maximum(-advantages * ratio.clamp(1 - clip.low, 1 + clip.high))
    return loss if clip.dual is None else loss.minimum(clip.dual * advantages.abs())


def _ratio(logprobs: Tensor, others: Tensor) -> Tensor:
    return (logprobs - others).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
