"""The back end for a Hugging Face language model: its weights and its optimizer, and saving them."""

import math
from dataclasses import asdict
from pathlib import Path

import torch
from transformers import PreTrainedModel

from ng_core.jsontext import Json, loads
from ng_core.modeling.devices import choose_device
from ng_core.modeling.language_model import decoder_layers, describe, load_language_model
from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.modeling.source import ModelSource
from ng_core.modeling.vision.processor import load_processor
from ng_core.protocol.errors import UsageError
from ng_core.protocol.weights import WeightsReport
from trainer_server.backends.base import Backend, Form, Pass
from trainer_server.backends.torch.language_model import fast_paths
from trainer_server.backends.torch.language_model.gradients import Gradients, MiniBatch
from trainer_server.backends.torch.language_model.grammar_masks import GrammarMasks
from trainer_server.backends.torch.language_model.loss_scale import LossScale
from trainer_server.backends.torch.language_model.micro_batch import MicroBatch
from trainer_server.backends.torch.language_model.offloading import Offloaded
from trainer_server.backends.torch.language_model.optimizer import adamw, read_state, restore, save_state
from trainer_server.backends.torch.language_model.scorer import Scorer
from trainer_server.backends.torch.language_model.value_head import ValueHead
from trainer_server.backends.torch.language_model.weights import BaseDigests, Trainable
from trainer_server.config import TrainerConfig
from trainer_server.data.batching import TrainingSample
from trainer_server.distributed import sharding
from trainer_server.measures import Quantity
from trainer_server.objectives.objective import Objective

# Of a GPU's memory. A model that takes less, with its optimizer, stays there during the sampler's turn.
_SMALL_SHARE = 1 / 3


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
        # A model that is to be sharded may not fit one device.
        first_device = device if sharding.count() == 1 else "cpu"
        self.weights = Trainable(source, first_device, dtype, config.lora, checkpoint, config.freeze_vision_tower)
        self._base_digests = self.weights.base_digests
        self._flops_per_token = (4 if config.lora else 6) * _active_parameters(self.weights.model)
        self.scorer = self._scorer_of(self.weights.model)
        self._reference = None
        if config.needs_reference and not config.lora:
            reference = load_language_model(source, first_device, dtype).requires_grad_(False)
            self._base_digests = BaseDigests.of(reference)
            self._reference = self._scorer_of(reference)
        masks = GrammarMasks(description.tokenizer, description.vocabulary_size)
        self.value_head = self._new_value_head() if config.has_value_head else None
        self.gradients = Gradients(self.scorer, self._reference_logprobs, config, self.device, masks, self.value_head)
        self.optimizer = adamw(self.weights.parameters, config)
        if checkpoint:
            self._resume(checkpoint, source.model_name)

    def measure(self, samples: list[TrainingSample], quantity: Quantity) -> dict[TrainingSample, list[float]]:
        self._offloaded.restore()
        self.gradients.make_plan(samples)
        own = self.gradients.own_share(samples, quantity)
        numbered = [(number, own[sample].tolist()) for number, sample in enumerate(samples) if sample in own]
        return {samples[number]: found for share in sharding.from_all(numbered) for number, found in share}

    def begin_step(
        self, mini_batches: list[list[TrainingSample]], objective: Objective, version: int
    ) -> list[MiniBatch]:
        self._offloaded.restore()
        self.gradients.make_plan([sample for samples in mini_batches for sample in samples])
        batches = []
        for number, samples in enumerate(mini_batches):
            kept = [sample for sample in samples if any(sample.advantages) or not objective.ignores_zero_advantage]
            batch = MiniBatch(kept, version, is_first=number == 0)
            batches.append(batch)
            if batch.is_first and not kept:
                batch.compared = [sample for sample in samples if sample.group == samples[0].group]
            # The first mini-batch sees the step's starting weights anyway.
            if objective.needs_start_logprobs and not batch.is_first:
                batch.start_logprobs = self.gradients.own_share(kept, "logprobs")
        groups = {sample.group for samples in mini_batches for sample in samples}
        used = {sample.group for batch in batches for sample in batch.samples}
        self._groups_skipped_share = 1 - len(used) / len(groups)
        self._tokens = 0
        return batches

    def forward_backward(self, batch: MiniBatch, objective: Objective) -> Pass:
        gradients = self.weights.gradients()
        scale_before = self.loss_scale.value
        while True:
            result, tokens = self.gradients.compute(batch, objective, self.loss_scale.value)
            self._norm = sharding.whole(torch.nn.utils.get_total_norm(gradients)).item() / self.loss_scale.value
            has_overflowed = math.isfinite(result.loss) and not math.isfinite(self._norm)
            if not (has_overflowed and self.loss_scale.shrink()):
                break
        if has_overflowed:
            # The scale was not the cause, and one that stayed this low would lose later gradients.
            self.loss_scale.value = scale_before
        self._tokens += tokens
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
            self.value_head.step(self.loss_scale.value)
        self.loss_scale.count_good_step()
        return float(self._norm)

    def end_step(self) -> Json:
        metrics = {"tokens_computed": self._tokens, "groups_skipped_share": self._groups_skipped_share}
        if self.loss_scale.is_on:
            metrics["loss_scale"] = self.loss_scale.value
        return metrics | {"flops": self._tokens * self._flops_per_token}

    def export(self, form: Form) -> NamedTensors:
        self._offloaded.restore()
        if form.adapter:
            return self.weights.adapter_tensors()
        tensors = self.weights.merged(self.dtype)
        return self.weights.as_checkpoint(tensors) if form.names == "checkpoint" else tensors

    def describe(self, form: Form) -> Json:
        if form.adapter:
            return self.weights.adapter_config()
        return dict(loads(self.weights.model.config.to_json_string()))

    def save(self, folder: Path) -> None:
        self._offloaded.restore()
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
        if not (only_if_large and self._is_small()):
            weights = [*self.scorer.parameters(), *(self._reference.parameters() if self._reference else ())]
            moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
            gradients = [parameter.grad for parameter in self.optimizer.state if parameter.grad is not None]
            self._offloaded.take([*weights, *moments], gradients)
        torch.cuda.empty_cache()

    def _is_small(self) -> bool:
        if not self._on_gpu:
            return True
        total: int = torch.cuda.get_device_properties(self.device).total_memory
        return bool(torch.cuda.memory_allocated(self.device) < _SMALL_SHARE * total)

    def _scorer_of(self, model: PreTrainedModel) -> Scorer:
        scorer = Scorer(model, self.dtype, self._pictures)
        fast_paths.try_trees(scorer)
        if self._on_gpu:
            fast_paths.try_flex_attention(scorer, self.device)
        compiles = self._on_gpu if self._config.compile == "auto" else self._config.compile
        # A failure inside a sharded model would leave the ranks apart, so its layers are not tried.
        if sharding.count() == 1 and compiles:
            fast_paths.try_compiling(scorer, self.device, math.sqrt(self.loss_scale.value))
        sharding.shard(scorer, decoder_layers(model), self.device.type, self.dtype)
        return scorer

    def _new_value_head(self) -> ValueHead:
        if not self.scorer.tree:
            raise UsageError("advantage: gae needs the hidden states of a model that is trained in packs, unlike this")
        hidden_size = self.weights.model.config.get_text_config().hidden_size
        return ValueHead(hidden_size, self._config.critic.learning_rate, self.device)

    def _resume(self, checkpoint: Path, name: str) -> None:
        state = read_state(checkpoint)
        # A branch may turn the KL term on or off, and then only one side has digests.
        if any(digest and state.get(key) not in (None, digest) for key, digest in self._base_digests._asdict().items()):
            raise UsageError(f"the weights of {name} have changed, so {checkpoint} can't be resumed on them")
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

    def _reference_logprobs(self, batch: MicroBatch) -> list[torch.Tensor]:
        if self._reference:
            return self._reference.all_logprobs(batch)
        with self.weights.without_adapter():
            return self.scorer.all_logprobs(batch)


def _active_parameters(model: PreTrainedModel) -> int:
    """Those that each token is multiplied by: no embedding that is only looked up, and only its own experts."""
    config = model.config.get_text_config()
    count: int = model.get_output_embeddings().weight.numel()
    for layer in decoder_layers(model):
        for weight in layer.parameters():
            is_experts = weight.dim() == 3 and getattr(config, "num_experts_per_tok", None)
            count += weight[0].numel() * config.num_experts_per_tok if is_experts else weight.numel()
    return count
