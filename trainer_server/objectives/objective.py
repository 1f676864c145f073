"""The objective: from log-probs to one loss, the same for every back end."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from trainer_server.measures import Measure, Total


@dataclass(frozen=True)
class Predictions:
    """What the weights being trained say. Each tensor is [token], for those with loss, or [transition]."""

    logprobs: torch.Tensor
    # There if the objective asks for it.
    entropy: torch.Tensor | None = None
    values: torch.Tensor | None = None


@dataclass(frozen=True)
class Targets:
    """What the same tokens carry. Each tensor is [token], with whole sequences one after the other."""

    # How many of the tokens each sequence has. None where each entry stands alone, as a transition does.
    lengths: list[int] | None
    # Each entry's share of its mini-batch's loss.
    weights: torch.Tensor | float
    advantages: torch.Tensor
    sampler_logprobs: torch.Tensor
    # Under the weights at the step's start, if the objective asks for them. Otherwise they may be the present ones.
    start_logprobs: torch.Tensor
    reference_logprobs: torch.Tensor | None = None
    # What the values should have been.
    returns: torch.Tensor | None = None


@dataclass(frozen=True)
class Loss:
    # These sequences' part of the mini-batch's loss.
    value: torch.Tensor
    # With an entry for each token, to be averaged.
    metrics: dict[str, torch.Tensor]


class Objective(Protocol):
    needs_start_logprobs: bool = False
    needs_reference_logprobs: bool = False
    needs_entropy: bool = False
    # Whether a sequence whose advantages are all 0 has no gradient, so that it can be skipped.
    ignores_zero_advantage: bool = False
    # Whether its tokens come from the sampler, and carry that one's log-probs.
    is_sampled: bool = True

    def prepare(self, mini_batches: list[Any], measure: Measure) -> tuple[list[Any], dict[str, Total]]:
        """Add to the samples what depends on other samples under the step's starting weights, and give its metrics."""
        return mini_batches, {}

    def __call__(self, predicted: Predictions, targets: Targets) -> Loss: ...

    def evaluate(self, samples: list[Any], measure: Measure) -> dict[str, Total]:
        """Return the `loss` and other metrics of held-out samples. Only an objective with such samples has them."""
        return {}
