"""Megatron's distributed AdamW, and the whole tensors that its shards make up."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.modeling.weights import Shapes
from trainer_server.backends import config as ours
from trainer_server.backends.common.optimizer_shards import first_state
from trainer_server.backends.megatron.conversion import HEAD, Reader, Weight, place
from trainer_server.backends.megatron.library import DistributedOptimizer, OptimizerConfig, parallel_state
from trainer_server.backends.megatron.pipeline import Pipeline


@dataclass(frozen=True)
class Shard:
    """The stretch of a flattened parameter that this rank steps."""

    parameter: torch.nn.Parameter
    weight: Weight
    span: slice
    # In float32, whatever the parameter's type.
    master: torch.Tensor
    state: dict[str, torch.Tensor]
    # Whether another rank steps the same numbers, and speaks for them.
    is_copy: bool


class ShardedAdam:
    """`get_megatron_optimizer` is not used: its ranks unpickle what they send each other, and it decays no norm."""

    def __init__(self, pipeline: Pipeline, config: ours.OptimizerConfig, shapes: Shapes, device: torch.device) -> None:
        self._stage = pipeline.stage
        self._config = config
        self.shapes = shapes
        self._device = device
        replica = pipeline.replica
        kinds = (
            (replica.buffers, replica.intra_dp_cp_group),
            (replica.expert_parallel_buffers, replica.intra_expt_dp_group),
        )
        self._optimizers = [_distributed(pipeline, buffers, group, config) for buffers, group in kinds if buffers]
        self.shards = [shard for optimizer in self._optimizers for shard in self._shards_of(optimizer)]
        # By the name of each of the module's tensors that they have a piece of.
        self._holders: dict[str, list[Shard]] = defaultdict(list)
        for shard in self.shards:
            pieces = [] if shard.is_copy else shard.weight.pieces(shard.parameter.detach(), self._stage.architecture)
            for name in {piece.name for piece in pieces}:
                self._holders[name].append(shard)

    def step(self, learning_rate: float) -> float | None:
        """Return the gradient's norm before clipping. If that is not finite, return None and change nothing."""
        for optimizer in self._optimizers:
            optimizer.prepare_grads()
        counted = [shard.master.grad for shard in self.shards if shard.master.grad is not None and not shard.is_copy]
        squared = torch.nn.utils.get_total_norm(counted).to(self._device, torch.float64) ** 2
        dist.all_reduce(squared)
        if not math.isfinite(norm := squared.sqrt().item()):
            return None
        clip = (self._config.max_grad_norm or math.inf) / (norm + 1e-6)
        if clip < 1 and self.shards:
            torch._foreach_mul_([shard.master.grad for shard in self.shards if shard.master.grad is not None], clip)
        for optimizer in self._optimizers:
            optimizer.optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step_with_ready_grads()
        return norm

    def load(self, read: Reader, into: Callable[[Shard], torch.Tensor]) -> None:
        for shard in self.shards:
            local = torch.empty_like(shard.parameter, dtype=torch.float32, requires_grad=False)
            into(shard).detach().copy_(shard.weight.fill(local, read, self._stage.architecture).view(-1)[shard.span])

    def whole(self, of: Callable[[Shard], torch.Tensor], dtype: torch.dtype) -> NamedTensors:
        """Yield the module's tensors on every rank, one at a time. Every rank must take all of them."""
        for name, shape in self.shapes.items():
            whole = torch.zeros(shape, dtype=dtype, device=self._device)
            for shard in self._holders[name]:
                local = whole.new_zeros(shard.parameter.shape)
                local.view(-1)[shard.span] = of(shard).detach()
                place(shard.weight.pieces(local, self._stage.architecture), name, whole)
            # One rank has each byte and the others have 0, so the sum is exact.
            dist.all_reduce(whole.view(torch.uint8))
            yield name, whole

    def _shards_of(self, optimizer: DistributedOptimizer) -> Iterator[Shard]:
        stage = self._stage
        for parameter in optimizer.model_param_gbuf_map:
            weight = stage.weights[parameter]
            span = optimizer._get_model_param_range_map(parameter)["param"]
            master = optimizer._get_main_param_and_optimizer_states(parameter)["param"]
            state = optimizer.optimizer.state[master] = first_state(master)
            is_copy = (weight.is_replicated and weight.part > 0) or (weight.name == HEAD and stage.architecture.is_tied)
            yield Shard(parameter, weight, slice(span.start, span.end), master, state, is_copy)


def _distributed(
    pipeline: Pipeline, buffers: list[object], replicas: dist.ProcessGroup, config: ours.OptimizerConfig
) -> DistributedOptimizer:
    parameters = [parameter for buffer in buffers for parameter in buffer.params]  # type: ignore[attr-defined]
    return DistributedOptimizer(
        torch.optim.AdamW(parameters, betas=config.adam_betas, weight_decay=config.weight_decay, fused=True),
        OptimizerConfig(use_distributed_optimizer=True, params_dtype=pipeline.dtype),
        grad_scaler=None,
        init_state_fn=None,
        model_chunks=[pipeline.replica],
        per_model_buffers={0: buffers},
        data_parallel_group=replicas,
        data_parallel_group_gloo=None,
        data_parallel_group_idx=parallel_state.get_model_parallel_group().rank(),
        distributed_optimizer_instance_id=0,
    )
