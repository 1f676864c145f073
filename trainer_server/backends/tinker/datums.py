"""Sequences as Tinker takes them, and a gradient as a loss that it has. No I/O.

For any loss L of the log-probs, the sum of each log-prob times dL/d(log-prob) has the same gradient. So the objective
is differentiated here as far as the log-probs, and Tinker does the rest.
"""

from dataclasses import dataclass

import tinker
import torch
from tinker.types import LossFnType

from trainer_server.data.batching import TrainingSample

# A sequence up to its last token with loss.
Ids = tuple[int, ...]


@dataclass(frozen=True)
class Slopes:
    """Both tensors are [token], for every token of the sequence after its first."""

    ids: Ids
    logprobs: torch.Tensor
    # The loss's derivative by each log-prob.
    slopes: torch.Tensor


def ids_of(sample: TrainingSample) -> Ids:
    return tuple(sample.ids[: sample.positions[-1] + 1])


def places_of(sample: TrainingSample) -> torch.Tensor:
    """Where its tokens with loss are among those after the first."""
    return torch.tensor(sample.positions) - 1


def unsupported(sample: TrainingSample) -> str | None:
    if sample.pictures:
        return "`backend: tinker` can't train on pictures"
    if temperature := next((one for one in sample.temperatures if one != 1), None):
        return f"a reply was sampled at temperature {temperature:g}, and Tinker computes log-probs only at 1"
    if sample.grammars or any(sample.kept_ids):
        return "a reply was sampled under a grammar, top_p or top_k, which Tinker's log-probs know nothing of"
    return None


def to_score(ids: Ids) -> tinker.Datum:
    """With `cross_entropy`, this has no gradient."""
    return _datum(ids, weights=torch.zeros(len(ids) - 1))


def for_sums(sequences: list[Slopes]) -> tuple[list[tinker.Datum], LossFnType]:
    return [_datum(one.ids, weights=-one.slopes) for one in sequences], "cross_entropy"


def for_means(sequences: list[Slopes]) -> tuple[list[tinker.Datum], LossFnType]:
    """SkyRL's JAX back end divides by each sequence's summed weights, and then by the number of sequences.

    Slopes may sum to nothing, so they go as advantages at a ratio of 1. Each token's weight is then 1.
    """
    data = [
        _datum(one.ids, logprobs=one.logprobs, advantages=-one.slopes * len(one.slopes) * len(sequences))
        for one in sequences
    ]
    return data, "importance_sampling"


def _datum(ids: Ids, **inputs: torch.Tensor) -> tinker.Datum:
    tensors = inputs | {"target_tokens": torch.tensor(ids[1:])}
    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints(list(ids[:-1])),
        loss_fn_inputs={name: tinker.TensorData.from_torch(tensor) for name, tensor in tensors.items()},
    )
