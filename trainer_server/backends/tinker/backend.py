"""The back end for Tinker. The service gives log-probs, the objective is differentiated here, and the service steps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ng_core.interop.tinker.saved import RECORD, AdapterShape, SavedWeights
from ng_core.interop.tinker.service import Service
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError
from ng_core.protocol.weights import WeightsReport
from trainer_server.backends.base import Backend, Form, Pass
from trainer_server.backends.tinker.config import ATTENTION, MLP, adapted_layers
from trainer_server.backends.tinker.datums import Slopes, ids_of, places_of, unsupported
from trainer_server.backends.tinker.remote_model import RemoteModel
from trainer_server.backends.tinker.remote_storage import RemoteStorage
from trainer_server.config import TrainerConfig
from trainer_server.data.batching import TrainingSample
from trainer_server.gap import ON_POLICY_GAP
from trainer_server.measures import Quantity, Total
from trainer_server.objectives.objective import Objective, Predictions, Targets

_STAY_REMOTE = "Tinker's weights are only referred to"
Logprobs = dict[TrainingSample, torch.Tensor]


@dataclass
class MiniBatch:
    # Never empty. If none has a gradient, a few stay, to be compared with the sampler and to give Adam a step.
    samples: list[TrainingSample]
    # Of the weights at the step's start, and whether they are still those.
    version: int
    is_first: bool
    # Under those weights, where they were worked out beforehand.
    start_logprobs: Logprobs = field(default_factory=dict)


class TinkerBackend(Backend):
    """A gradient that the service has can't be taken back, so `forward_backward` only gets one ready to be sent."""

    device = torch.device("cpu")
    # The service does not say. This is the coarsest, for the limit on the gap to the sampler.
    dtype = torch.bfloat16

    def __init__(self, config: TrainerConfig, policy: WeightsReport, checkpoint: Path | None) -> None:
        settings = config.tinker
        adapter = _adapter_of(config, policy)
        saved = _saved_in(checkpoint, adapter) if checkpoint else None
        assert settings.base_url
        service = Service(settings.base_url, settings.api_key, adapter.base_model, settings.timeout)
        if service.model.trainable is False:
            raise UsageError(f"Tinker at {settings.base_url} does not train '{adapter.base_model}'")
        try:
            self._model = RemoteModel(service, config, adapter, saved.state if saved else None)
        except MeshError as error:
            if not (saved and error.type == ErrorType.UPSTREAM_NOT_FOUND):
                raise
            gone = f"{checkpoint} stands for {saved.state}, which was saved at {saved.base_url} and is not found"
            raise UsageError(f"{gone}; it may have expired or been deleted. {error.message}") from None
        self._model.require_sums()
        # An adapter that is never trained is the base model, with the same rounding as the policy.
        self._reference = RemoteModel(service, config, adapter, None) if config.needs_reference else None
        self.storage = RemoteStorage(service, self._model, adapter, config)
        self._gradient: list[Slopes] = []

    def measure(self, samples: list[TrainingSample], quantity: Quantity) -> dict[TrainingSample, list[float]]:
        assert quantity != "values"
        if problem := next(filter(None, map(unsupported, samples)), None):
            raise UsageError(problem)
        found = _logprobs(self._model if quantity == "logprobs" else self._reference, samples)
        return {sample: logprobs.tolist() for sample, logprobs in found.items()}

    def begin_step(
        self, mini_batches: list[list[TrainingSample]], objective: Objective, version: int
    ) -> list[MiniBatch]:
        batches = []
        used: set[int] = set()
        for number, samples in enumerate(mini_batches):
            kept = [sample for sample in samples if any(sample.advantages) or not objective.ignores_zero_advantage]
            used.update(sample.group for sample in kept)
            first_group = [sample for sample in samples if sample.group == samples[0].group]
            batches.append(MiniBatch(kept or first_group, version, is_first=number == 0))
        if objective.needs_start_logprobs:
            start = _logprobs(self._model, [sample for batch in batches for sample in batch.samples])
            for batch in batches:
                batch.start_logprobs = start
        groups = {sample.group for samples in mini_batches for sample in samples}
        self._groups_skipped_share = 1 - len(used) / len(groups)
        self._tokens = 0
        return batches

    def forward_backward(self, batch: MiniBatch, objective: Objective) -> Pass:
        samples = batch.samples
        whole = self._model.logprobs(map(ids_of, samples))
        logprobs = torch.cat([whole[ids_of(sample)][places_of(sample)] for sample in samples]).requires_grad_()
        start = _joined(batch.start_logprobs, samples) if batch.start_logprobs else logprobs.detach()
        needs_reference = objective.needs_reference_logprobs
        lengths = [len(sample.positions) for sample in samples]
        targets = Targets(
            lengths=lengths,
            weights=_for_each_token([sample.weight for sample in samples], lengths),
            advantages=torch.tensor([one for sample in samples for one in sample.advantages], dtype=torch.float32),
            sampler_logprobs=torch.tensor([one for sample in samples for one in sample.logprobs], dtype=torch.float32),
            start_logprobs=start,
            reference_logprobs=_joined(_logprobs(self._reference, samples), samples) if needs_reference else None,
        )
        loss = objective(Predictions(logprobs), targets)
        [slopes] = torch.autograd.grad(loss.value, logprobs)
        self._gradient = [
            _spread(sample, whole[ids_of(sample)], own)
            for sample, own in zip(samples, slopes.split(lengths), strict=True)
        ]
        self._tokens += sum(sample.positions[-1] for sample in samples)
        metrics = dict(loss.metrics)
        if objective.is_sampled:
            # Its expectation over sampled tokens is the entropy.
            metrics["entropy"] = -logprobs
            if batch.is_first or batch.start_logprobs:
                metrics["logprob_abs_diff"] = (start - targets.sampler_logprobs).abs()
                is_on_policy = _for_each_token([sample.version == batch.version for sample in samples], lengths).bool()
                metrics[ON_POLICY_GAP] = metrics["logprob_abs_diff"][is_on_policy]
        totals = {name: Total(values.detach().double().sum().item(), len(values)) for name, values in metrics.items()}
        return Pass(loss.value.item(), totals)

    def optim_step(self, learning_rate: float) -> float | None:
        if not all(math.isfinite(one.slopes.square().sum()) for one in self._gradient):
            return None
        return self._model.step(self._gradient, learning_rate)

    def end_step(self) -> Json:
        self._gradient = []
        return {"tokens_computed": self._tokens, "groups_skipped_share": self._groups_skipped_share}

    def export(self, form: Form) -> Iterator[tuple[str, torch.Tensor]]:
        raise NotImplementedError(_STAY_REMOTE)

    def describe(self, form: Form) -> Json:
        raise NotImplementedError(_STAY_REMOTE)

    def save(self, folder: Path) -> None:
        self.storage.save_checkpoint(folder)

    def finish(self, folder: Path) -> None:
        self.storage.save_final(folder)

    def offload(self, only_if_large: bool) -> None:
        return


def _adapter_of(config: TrainerConfig, policy: WeightsReport) -> AdapterShape:
    assert config.lora and policy.abilities.tinker_model
    layers = adapted_layers(config.lora)
    return AdapterShape(
        base_model=policy.abilities.tinker_model,
        rank=config.lora.rank,
        train_attn=layers >= ATTENTION,
        train_mlp=layers >= MLP,
    )


def _saved_in(checkpoint: Path, adapter: AdapterShape) -> SavedWeights:
    """A branch has no fingerprint to hold it to its parent's adapter, and the service would silently take that."""
    saved = SavedWeights.read(checkpoint / RECORD)
    if saved.adapter != adapter:
        raise UsageError(f"{checkpoint} has an adapter with {saved.adapter}, and this run asks for {adapter}")
    return saved


def _logprobs(model: RemoteModel | None, samples: list[TrainingSample]) -> Logprobs:
    """Each tensor is [token], for those with loss."""
    assert model
    whole = model.logprobs(map(ids_of, samples))
    return {sample: whole[ids_of(sample)][places_of(sample)] for sample in samples}


def _joined(logprobs: Logprobs, samples: list[TrainingSample]) -> torch.Tensor:
    return torch.cat([logprobs[sample] for sample in samples])


def _for_each_token(values: list[float], lengths: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32).repeat_interleave(torch.tensor(lengths))


def _spread(sample: TrainingSample, logprobs: torch.Tensor, slopes: torch.Tensor) -> Slopes:
    """Tokens without loss have no slope."""
    return Slopes(ids_of(sample), logprobs, torch.zeros_like(logprobs).index_copy(0, places_of(sample), slopes))
