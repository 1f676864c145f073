"""The Megatron back end. Its checkpoints are those of the torch one, so they resume under any layout of either."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from ng_core.jsontext import Json, loads
from ng_core.modeling.devices import choose_device
from ng_core.modeling.language_model import as_checkpoint, describe
from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.modeling.source import ModelSource
from ng_core.protocol.errors import UsageError
from ng_core.protocol.weights import WeightsReport
from trainer_server.backends.base import Backend, Form, Pass
from trainer_server.backends.common.base_digests import BaseDigests
from trainer_server.backends.common.gradients import Gradients, MiniBatch
from trainer_server.backends.common.grammar_masks import GrammarMasks
from trainer_server.backends.common.models import active_parameters, save_model
from trainer_server.backends.common.offloading import Offloaded, takes_little_memory
from trainer_server.backends.common.optimizer_shards import read_state, write_state
from trainer_server.backends.common.probes import try_flex_attention
from trainer_server.backends.common.value_head import ValueHead
from trainer_server.backends.megatron.config import MegatronLayout
from trainer_server.backends.megatron.library import parallel_state, tensor_parallel
from trainer_server.backends.megatron.moments import restore_moments, save_moments
from trainer_server.backends.megatron.optimizer import ShardedAdam
from trainer_server.backends.megatron.pipeline import Pipeline
from trainer_server.backends.megatron.pretrained import Pretrained
from trainer_server.config import TrainerConfig
from trainer_server.data.batching import TrainingSample
from trainer_server.distributed import sharding
from trainer_server.measures import Quantity
from trainer_server.objectives.objective import Objective


class MegatronBackend(Backend):
    def __init__(self, config: TrainerConfig, policy: WeightsReport, checkpoint: Path | None) -> None:
        source = ModelSource.of_policy(policy)
        device, dtype = choose_device(config.device, config.dtype)
        self.device = _megatrons_device(device)
        self.dtype = getattr(torch, dtype)
        self._layout = config.megatron
        self._offloaded = Offloaded()
        if checkpoint and (checkpoint / "adapter_config.json").exists():
            raise UsageError(f"{checkpoint} holds a LoRA adapter, which needs `backend: torch`")
        self._pretrained = Pretrained(
            replace(source, model_name=str(checkpoint), revision=None) if checkpoint else source
        )
        self._pretrained.architecture.require_fit(self._layout)
        description = describe(source)
        self._tokenizer = description.tokenizer
        _form_groups(self._layout, config.seed)

        self.pipeline = self._pipeline_of(self._pretrained, trains=True)
        self.optimizer = ShardedAdam(self.pipeline, config, self._pretrained.shapes, self.device)
        # The parameters themselves may have rounded them.
        self.optimizer.load(self._pretrained.read, lambda shard: shard.master)
        self._reference = None
        self._base_digests = BaseDigests()
        if config.needs_reference:
            base = Pretrained(source)
            self._reference = self._pipeline_of(base, trains=False)
            self._base_digests = _digests_of(base)
        hidden_size = self._pretrained.architecture.hidden_size
        has_critic = config.has_value_head
        self.value_head = ValueHead(hidden_size, config.critic.learning_rate, self.device) if has_critic else None
        masks = GrammarMasks(description.tokenizer, description.vocabulary_size)
        self.gradients = Gradients(self.pipeline, self._as_reference, config, self.device, masks, self.value_head)
        if checkpoint:
            self._resume(checkpoint, source.model_name)

    def measure(self, samples: list[TrainingSample], quantity: Quantity) -> dict[TrainingSample, list[float]]:
        self._offloaded.restore()
        return self.gradients.measure(samples, quantity)

    def begin_step(
        self, mini_batches: list[list[TrainingSample]], objective: Objective, version: int
    ) -> list[MiniBatch]:
        self._offloaded.restore()
        return self.gradients.begin_step(mini_batches, objective, version)

    def forward_backward(self, batch: MiniBatch, objective: Objective) -> Pass:
        return self.gradients.compute(batch, objective, loss_scale=1)

    def optim_step(self, learning_rate: float) -> float | None:
        norm = self.optimizer.step(learning_rate)
        if self.value_head and norm is not None:
            # Each tensor-parallel rank of a last stage has the whole gradient of its replica.
            self.value_head.step(self._layout.tensor_parallel)
        return norm

    def end_step(self) -> Json:
        return self.gradients.end_step(6 * active_parameters(self._pretrained.module))

    def export(self, form: Form) -> NamedTensors:
        tensors = self._weights(self.dtype)
        return as_checkpoint(self._pretrained.module, tensors) if form.names == "checkpoint" else tensors

    def describe(self, form: Form) -> Json:
        return dict(loads(self._pretrained.module.config.to_json_string()))

    def save(self, folder: Path) -> None:
        self.finish(folder)
        save_moments(self.optimizer, folder)
        state = {"random": torch.get_rng_state(), "gpu_random": None, **self._base_digests._asdict()}
        write_state(state | ({"value_head": self.value_head.state()} if self.value_head else {}), folder)

    def finish(self, folder: Path) -> None:
        pretrained = self._pretrained
        save_model(pretrained.module, pretrained.stored_config, self._weights(torch.float32), torch.float32, folder)
        if sharding.rank() == 0:
            self._tokenizer.save_pretrained(folder)

    def offload(self, only_if_large: bool) -> None:
        if not (only_if_large and takes_little_memory(self.device)):
            parameters = list(self.pipeline.stage.parameters())
            frozen = self._reference.stage.parameters() if self._reference else ()
            stepped = [tensor for shard in self.optimizer.shards for tensor in (shard.master, *shard.state.values())]
            self._offloaded.take([*parameters, *frozen, *stepped], [parameter.main_grad for parameter in parameters])
        torch.cuda.empty_cache()

    def _weights(self, dtype: torch.dtype) -> NamedTensors:
        self._offloaded.restore()
        return self.optimizer.whole(lambda shard: shard.master, dtype)

    def _pipeline_of(self, pretrained: Pretrained, *, trains: bool) -> Pipeline:
        pipeline = Pipeline(pretrained, self._layout, self.dtype, self.device, trains=trains)
        pipeline.stage.load(pretrained.read)
        if self.device.type == "cuda":
            try_flex_attention(pipeline, self.device)
        return pipeline

    @contextlib.contextmanager
    def _as_reference(self) -> Iterator[Pipeline]:
        assert self._reference
        yield self._reference

    def _resume(self, checkpoint: Path, name: str) -> None:
        state = read_state(checkpoint)
        self._base_digests.require_same(state, name, checkpoint)
        restore_moments(self.optimizer, state, checkpoint)
        if self.value_head and "value_head" in state:
            self.value_head.restore(state["value_head"])
        torch.set_rng_state(state["random"].clone())


def _megatrons_device(wanted: str) -> torch.device:
    """Megatron puts everything where `current_device` says, whatever it is told."""
    with contextlib.suppress(RuntimeError, AssertionError):
        if (device := torch.device(torch.cuda.current_device())).type == wanted:
            return device
    raise UsageError("Megatron computes only on NVIDIA GPUs; on a CPU, use `backend: torch`")


def _form_groups(layout: MegatronLayout, seed: int) -> None:
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor_parallel,
        pipeline_model_parallel_size=layout.pipeline_parallel,
        expert_model_parallel_size=layout.expert_parallel,
        expert_tensor_parallel_size=layout.expert_tensor_parallel,
        create_gloo_process_groups=False,
    )
    torch.manual_seed(seed)
    # Nothing is drawn, but the layers ask for these generators.
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def _digests_of(base: Pretrained) -> BaseDigests:
    """Only the first rank reads all of the files."""
    tensors = (base.read(name, (slice(None),)) for name in base.shapes)
    own = BaseDigests.of(tensors) if sharding.rank() == 0 else BaseDigests()
    return BaseDigests(*sharding.from_all(own)[0])
