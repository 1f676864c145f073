"""The back end for a Hugging Face language model: its weights and its optimizer, and saving them."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from ng_core.jsontext import Json, loads
from ng_core.modeling.devices import choose_device
from ng_core.modeling.language_model import as_checkpoint, describe
from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.modeling.source import ModelSource
from ng_core.modeling.vision.processor import load_processor
from ng_core.protocol.errors import UsageError
from ng_core.protocol.weights import WeightsReport
from trainer_server.backends.base import Backend, Form, Pass
from trainer_server.backends.common.base_digests import BaseDigests
from trainer_server.backends.common.gradients import Gradients, MiniBatch
from trainer_server.backends.common.grammar_masks import GrammarMasks
from trainer_server.backends.common.models import active_parameters
from trainer_server.backends.common.offloading import Offloaded, takes_little_memory
from trainer_server.backends.common.optimizer_shards import read_state
from trainer_server.backends.common.probes import try_flex_attention
from trainer_server.backends.common.value_head import ValueHead
from trainer_server.backends.torch.language_model import fast_paths
from trainer_server.backends.torch.language_model.loading import LoadedModel
from trainer_server.backends.torch.language_model.loss_scale import LossScale
from trainer_server.backends.torch.language_model.scorer import Scorer
from trainer_server.backends.torch.language_model.weights import Trainable
from trainer_server.backends.torch.optimizer import adamw, make_state, restore, save_state
from trainer_server.config import TrainerConfig
from trainer_server.data.batching import TrainingSample
from trainer_server.distributed import sharding
from trainer_server.measures import Quantity
from trainer_server.objectives.objective import Objective


class LanguageModelBackend(Backend):
    def __init__(self, config: TrainerConfig, policy: WeightsReport, checkpoint: Path | None) -> None:
        source = ModelSource.of_policy(policy)
        device, dtype = choose_device(config.device, config.dtype)
        self.device = torch.device(device)
        self.dtype = getattr(torch, dtype)
        self._config = config
        self._on_gpu = self.device.type == "cuda"
        self._offloaded = Offloaded()
        if self._on_gpu and self.device.index is not None:
            torch.cuda.set_device(self.device)
        torch.manual_seed(config.seed)
        description = describe(source)
        self._tokenizer = description.tokenizer
        self._pictures = load_processor(source, description.tokenizer)
        self.loss_scale = LossScale.starting(dtype == "float16")
        self.weights = Trainable(source, self.device, dtype, config.lora, checkpoint, config.freeze_vision_tower)
        self._base_digests = self.weights.base_digests
        self._flops_per_token = (4 if config.lora else 6) * active_parameters(self.weights.model)
        self.scorer = self._scorer_of(self.weights.loaded)
        self._reference = None
        if config.needs_reference and not config.lora:
            reference = LoadedModel(source, self.device, dtype)
            reference.model.requires_grad_(False)
            self._base_digests = BaseDigests.of(reference.parameters())
            self._reference = self._scorer_of(reference)
        masks = GrammarMasks(description.tokenizer, description.vocabulary_size)
        self.value_head = self._new_value_head() if config.has_value_head else None
        self.gradients = Gradients(self.scorer, self._as_reference, config, self.device, masks, self.value_head)
        self.optimizer = adamw(self.weights.parameters, config)
        # A sampler on the same GPU takes what it finds free. On a CPU the state can wait for the first step.
        if self._on_gpu or checkpoint:
            make_state(self.optimizer)
        if checkpoint:
            self._resume(checkpoint, source.model_name)

    def measure(self, samples: list[TrainingSample], quantity: Quantity) -> dict[TrainingSample, list[float]]:
        self._offloaded.restore()
        return self.gradients.measure(samples, quantity)

    def begin_step(
        self, mini_batches: list[list[TrainingSample]], objective: Objective, version: int
    ) -> list[MiniBatch]:
        self._offloaded.restore()
        make_state(self.optimizer)
        return self.gradients.begin_step(mini_batches, objective, version)

    def forward_backward(self, batch: MiniBatch, objective: Objective) -> Pass:
        gradients = self.weights.gradients()
        scale_before = self.loss_scale.value
        while True:
            result = self.gradients.compute(batch, objective, self.loss_scale.value)
            self._norm = sharding.whole(torch.nn.utils.get_total_norm(gradients)).item() / self.loss_scale.value
            has_overflowed = math.isfinite(result.loss) and not math.isfinite(self._norm)
            if not (has_overflowed and self.loss_scale.shrink()):
                break
        if has_overflowed:
            # The scale was not the cause, and one that stayed this low would lose later gradients.
            self.loss_scale.value = scale_before
        return result

    def optim_step(self, learning_rate: float) -> float | None:
        if not math.isfinite(self._norm):
            return None
        clip = min(1, (self._config.max_grad_norm or math.inf) / (self._norm + 1e-6))
        if (factor := clip / self.loss_scale.value) != 1:
            torch._foreach_mul_(self.weights.gradients(), factor)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        if self.value_head:
            self.value_head.step(self.loss_scale.value * sharding.count())
        self.loss_scale.count_good_step()
        return float(self._norm)

    def end_step(self) -> Json:
        metrics = self.gradients.end_step(self._flops_per_token)
        return metrics | ({"loss_scale": self.loss_scale.value} if self.loss_scale.is_on else {})

    def export(self, form: Form) -> NamedTensors:
        self._offloaded.restore()
        if form.adapter:
            return self.weights.adapter_tensors()
        tensors = self.weights.merged(self.dtype)
        return as_checkpoint(self.weights.model, tensors) if form.names == "checkpoint" else tensors

    def describe(self, form: Form) -> Json:
        if form.adapter:
            return self.weights.adapter_config()
        return dict(loads(self.weights.model.config.to_json_string()))

    def save(self, folder: Path) -> None:
        self._offloaded.restore()
        make_state(self.optimizer)
        self.weights.save_trained(folder)
        self._save_tokenizer(folder)
        gpu_random = torch.cuda.get_rng_state(self.device) if self._on_gpu else None
        rest = {"random": torch.get_rng_state(), "gpu_random": gpu_random, **self._base_digests._asdict()}
        if self.loss_scale.is_on:
            rest["loss_scale"] = asdict(self.loss_scale)
        if self.value_head:
            rest["value_head"] = self.value_head.state()
        save_state(self.optimizer, rest, folder)

    def finish(self, folder: Path) -> None:
        self._offloaded.restore()
        self.weights.save_merged(folder)
        self._save_tokenizer(folder)
        if self._config.lora:
            self.weights.save_trained(folder / "adapter")

    def offload(self, only_if_large: bool) -> None:
        if not (only_if_large and takes_little_memory(self.device)):
            weights = [*self.scorer.parameters(), *(self._reference.parameters() if self._reference else ())]
            moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
            gradients = [parameter.grad for parameter in self.optimizer.state if parameter.grad is not None]
            self._offloaded.take([*weights, *moments], gradients)
        torch.cuda.empty_cache()

    def _scorer_of(self, loaded: LoadedModel) -> Scorer:
        scorer = Scorer(loaded.model, self.dtype, self._pictures)
        with loaded.runnable():
            fast_paths.try_trees(scorer)
        if self._on_gpu:
            try_flex_attention(scorer, self.device)
        compiles = self._on_gpu if self._config.compile == "auto" else self._config.compile
        # A failure inside a sharded model would leave the ranks apart, so its layers are not tried.
        if sharding.count() == 1 and compiles:
            fast_paths.try_compiling(scorer, self.device, math.sqrt(self.loss_scale.value))
        sharding.shard(scorer, loaded.whole_layers(), self.device.type, self.dtype)
        return scorer

    def _new_value_head(self) -> ValueHead:
        if not self.scorer.tree:
            raise UsageError("advantage: gae needs the hidden states of a model that is trained in packs, unlike this")
        hidden_size = self.weights.model.config.get_text_config().hidden_size
        return ValueHead(hidden_size, self._config.critic.learning_rate, self.device)

    def _resume(self, checkpoint: Path, name: str) -> None:
        state = read_state(checkpoint)
        self._base_digests.require_same(state, name, checkpoint)
        restore(self.optimizer, state, checkpoint)
        if self.loss_scale.is_on and "loss_scale" in state:
            self.loss_scale = LossScale(**state["loss_scale"])
        if self.value_head and "value_head" in state:
            self.value_head.restore(state["value_head"])
        torch.set_rng_state(state["random"].clone())
        if self._on_gpu and state["gpu_random"] is not None:
            torch.cuda.set_rng_state(state["gpu_random"].clone(), self.device)

    def _save_tokenizer(self, folder: Path) -> None:
        if sharding.rank() == 0:
            self._tokenizer.save_pretrained(folder)
            if self._pictures:
                self._pictures.save(folder)

    @contextlib.contextmanager
    def _as_reference(self) -> Iterator[Scorer]:
        if self._reference:
            yield self._reference
        else:
            with self.weights.without_adapter():
                yield self.scorer
