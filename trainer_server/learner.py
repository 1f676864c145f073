"""One update, and one export, for any back end. Each rank runs one of these, and all return the same results."""

import math
import resource
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ng_core.jsontext import Json
from ng_core.modeling.devices import free_memory
from ng_core.modeling.shared_tensors import layout_of, size_of
from ng_core.protocol.weights import WeightsReport
from trainer_server import gap
from trainer_server.backends.base import Backend, Form, Learner
from trainer_server.config import TrainerConfig
from trainer_server.distributed import sharding
from trainer_server.measures import Total, add_totals, means_of
from trainer_server.objectives.objective import Objective
from trainer_server.objectives.policy_gradient import PolicyGradient
from trainer_server.objectives.supervised import NextToken, Preference
from trainer_server.weight_sync.files import write_weights, writing_to
from trainer_server.weight_sync.shared_copy import SharedCopy

# Shared weights stay on a GPU only if they take at most this much of what is free there.
_SHARED_SHARE = 0.25
# And at most this much of the card, beside a sampler that takes nearly all of it when it wakes.
_SPARE_SHARE = 0.04


def backend_class(config: TrainerConfig) -> Callable[[TrainerConfig, WeightsReport, Path | None], Backend]:
    """Each needs libraries that the other does not."""
    if config.backend == "megatron":
        from trainer_server.backends.megatron.backend import MegatronBackend

        return MegatronBackend
    if config.vla:
        from trainer_server.backends.torch.vla.backend import VlaBackend

        return VlaBackend
    if config.embodied:
        from trainer_server.backends.torch.embodied.backend import EmbodiedBackend

        return EmbodiedBackend
    if config.backend == "tinker":
        from trainer_server.backends.tinker.backend import TinkerBackend

        return TinkerBackend
    from trainer_server.backends.torch.language_model.backend import LanguageModelBackend

    return LanguageModelBackend


def objective_of(config: TrainerConfig) -> Objective:
    if config.loss == "sft":
        return NextToken()
    return Preference(config.dpo_beta) if config.loss == "dpo" else PolicyGradient(config)


class TorchLearner(Learner):
    def __init__(self, config: TrainerConfig, policy: WeightsReport, checkpoint: Path | None) -> None:
        """`policy` is what the model server says of its weights."""
        self._config = config
        self._sampler = policy.abilities
        self.objective = objective_of(config)
        self.backend = backend_class(config)(config, policy, checkpoint)
        self._shared: SharedCopy | None = None
        self._shared_as: tuple[Form, bool] | None = None

    def update(self, mini_batches: list[Any], learning_rate: float, version: int) -> Json:
        if not mini_batches:  # Every rollout was masked.
            return {"updates_skipped": 0}
        backend = self.backend
        totals: dict[str, Total] = {}
        skipped = 0
        mini_batches, prepared = self.objective.prepare(mini_batches, backend.measure)
        for number, batch in enumerate(backend.begin_step(mini_batches, self.objective, version)):
            result = backend.forward_backward(batch, self.objective)
            on_policy_gap = result.totals.pop(gap.ON_POLICY_GAP, None)
            dtype = str(backend.dtype).removeprefix("torch.")
            if number == 0 and (refusal := gap.refusal(on_policy_gap, self._config, dtype, self._sampler.dtype)):
                return {"refusal": refusal}
            norm = backend.optim_step(learning_rate) if math.isfinite(result.loss) else None
            if norm is None:
                skipped += 1
            else:
                result.totals["loss"] = Total(result.loss, 1)
                if not math.isnan(norm):
                    result.totals["grad_norm"] = Total(norm, 1)
            add_totals(totals, result.totals)
        return means_of(totals | prepared) | {"updates_skipped": skipped} | backend.end_step()

    def evaluate(self, samples: list[Any]) -> Json:
        return {name: list(total) for name, total in self.objective.evaluate(samples, self.backend.measure).items()}

    def hardware(self) -> Json:
        if self.backend.device.type == "cuda":
            peak_bytes = torch.cuda.max_memory_allocated(self.backend.device)
        else:
            peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        flops, peaks = zip(*sharding.from_all([self._peak_flops, peak_bytes]), strict=True)
        return {"peak_flops": sum(flops), "peak_memory_gb": max(peaks) / 1e9}

    def write(self, folder: Path, form: Form) -> None:
        if sharding.rank() == 0:
            with writing_to(folder):
                write_weights(folder, self.backend.export(form), self.backend.describe(form), form.adapter)
        else:
            deque(self.backend.export(form), maxlen=0)

    def share(self, form: Form, on_gpu: bool) -> None:
        if not self._shared or self._shared_as != (form, on_gpu):
            self._shared = None
            self._shared_as = (form, on_gpu)
            layout = layout_of(self.backend.export(form))
            device = self.backend.device
            fits = on_gpu and device.type == "cuda" and size_of(layout) < self._room_to_share(device)
            self._shared = SharedCopy(layout, device if fits else torch.device("cpu"))
        self._shared.fill(self.backend.export(form))

    def invitation_to_read(self) -> Json:
        return self._shared.invitation() if self._shared else {}

    def save(self, folder: Path) -> None:
        with writing_to(folder):
            self.backend.save(folder)

    def finish(self, folder: Path) -> None:
        with writing_to(folder):
            self.backend.finish(folder)

    def offload(self, only_if_large: bool) -> None:
        self.backend.offload(only_if_large)

    def _room_to_share(self, device: torch.device) -> float:
        room = _SHARED_SHARE * free_memory(device)
        if self._sampler.fits_free_memory:
            return room
        total: int = torch.cuda.get_device_properties(device).total_memory
        return min(room, _SPARE_SHARE * total)

    @cached_property
    def _peak_flops(self) -> float:
        return matmul_flops(self.backend.device, self.backend.dtype)


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of a few large products. It is measured, so that it needs no table of cards."""
    on_gpu = device.type == "cuda"
    size = 8192 if on_gpu else 512
    generator = torch.Generator(device).manual_seed(0)
    square = torch.randn(size, size, generator=generator, device=device, dtype=dtype)
    best = math.inf
    for _ in range(5):
        started = time.perf_counter()
        # Reading a value waits for the device.
        torch.mm(square, square.T)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best
