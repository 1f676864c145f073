"""The learner for Tinker, which hands out references to weights where the others hand out tensors."""

from typing import Any

from ng_core.jsontext import Json
from trainer_server.backends.base import RemoteLearner
from trainer_server.backends.tinker.backend import TinkerBackend
from trainer_server.backends.tinker.datums import unsupported
from trainer_server.learner import TorchLearner


class TinkerLearner(TorchLearner, RemoteLearner):
    backend: TinkerBackend

    def update(self, mini_batches: list[Any], learning_rate: float, version: int) -> Json:
        # An agent may choose its own temperature, which no config shows.
        problems = (unsupported(sample) for samples in mini_batches for sample in samples)
        if problem := next(filter(None, problems), None):
            return {"refusal": problem}
        return super().update(mini_batches, learning_rate, version)

    def reference(self) -> str:
        return self.backend.storage.save_for_sampler()
