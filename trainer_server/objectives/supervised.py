"""The objectives that learn from given replies: supervised fine-tuning, and direct preference optimisation."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch.nn.functional import logsigmoid

from trainer_server.data.batching import TrainingSample
from trainer_server.measures import Measure, Total
from trainer_server.objectives.objective import Loss, Objective, Predictions, Targets

MiniBatches = list[list[TrainingSample]]


class NextToken(Objective):
    """The cross-entropy of the tokens with loss."""

    is_sampled = False

    def __call__(self, predicted: Predictions, targets: Targets) -> Loss:
        return Loss(-(predicted.logprobs * targets.weights).sum(), {})

    def evaluate(self, samples: list[TrainingSample], measure: Measure) -> dict[str, Total]:
        logprobs = measure(samples, "logprobs").values()
        return {"loss": Total(-sum(map(sum, logprobs)), sum(map(len, logprobs)))}


class Preference(Objective):
    """DPO. A pair is a group, whose chosen reply comes with the advantage 1 and whose rejected one with -1.

    The two may be in different passes, or on different ranks. So their margin is measured first, and the slope of the
    loss at that margin becomes the weight of their log-probs. That gives DPO's gradient exactly.
    """

    is_sampled = False

    def __init__(self, beta: float) -> None:
        self._beta = beta

    def prepare(self, mini_batches: MiniBatches, measure: Measure) -> tuple[MiniBatches, dict[str, Total]]:
        [samples] = mini_batches
        margins = self._margins(samples, measure)
        slopes = self._beta * torch.tensor(list(margins.values()), dtype=torch.float64).neg().sigmoid()
        by_pair = dict(zip(margins, slopes.tolist(), strict=True))
        return [[replace(sample, weight=by_pair[sample.group] / len(margins)) for sample in samples]], _metrics(margins)

    def __call__(self, predicted: Predictions, targets: Targets) -> Loss:
        return Loss(-(predicted.logprobs * targets.advantages * targets.weights).sum(), {})

    def evaluate(self, samples: list[TrainingSample], measure: Measure) -> dict[str, Total]:
        return _metrics(self._margins(samples, measure))

    def _margins(self, samples: list[TrainingSample], measure: Measure) -> dict[int, float]:
        logprobs = measure(samples, "logprobs")
        references = measure(samples, "reference_logprobs")
        margins: dict[int, float] = defaultdict(float)
        for sample in samples:
            log_ratio = sum(logprobs[sample]) - sum(references[sample])
            margins[sample.group] += self._beta * sample.advantages[0] * log_ratio
        return margins


def _metrics(by_pair: dict[int, float]) -> dict[str, Total]:
    margins = torch.tensor(list(by_pair.values()), dtype=torch.float64)
    figures = {"loss": -logsigmoid(margins), "preference_margin": margins, "preference_accuracy": margins > 0}
    return {name: Total(values.sum().item(), len(values)) for name, values in figures.items()}
