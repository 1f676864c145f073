"""A model's stages as a `Network`, whose micro-batches follow Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from trainer_server.backends.common.memory_plan import Footprint
from trainer_server.backends.common.micro_batch import MicroBatch, MicroBatches
from trainer_server.backends.common.network import Network, Role
from trainer_server.backends.common.tree_attention import PlainTree
from trainer_server.backends.megatron.config import MegatronLayout
from trainer_server.backends.megatron.library import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
    get_forward_backward_func,
    parallel_state,
)
from trainer_server.backends.megatron.pretrained import Pretrained
from trainer_server.backends.megatron.stage import Stage

# With this many for each stage, a stage waits for less than a fifth of the time.
_MICRO_BATCHES_PER_STAGE = 4
# Takes a micro-batch and its states, and gives what the backward pass starts from.
_LossOf = Callable[[MicroBatch, torch.Tensor], torch.Tensor]


class Pipeline(Network):
    def __init__(
        self, pretrained: Pretrained, layout: MegatronLayout, dtype: torch.dtype, device: torch.device, *, trains: bool
    ) -> None:
        super().__init__(dtype, _footprint(pretrained, layout, dtype), _role(layout))
        self.stage = Stage(pretrained, layout, dtype, device).requires_grad_(trains)
        self.tree = PlainTree
        self.attention_shapes = [self.stage.attention_shape]
        self._device = device
        self.replica = self.stage
        if trains:
            config = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
            self.replica = DistributedDataParallel(self.stage.config, config, self.stage)

    def run_forward(self, batches: MicroBatches, use: Callable[[MicroBatch, torch.Tensor], None]) -> None:
        def nothing(batch: MicroBatch, states: torch.Tensor) -> torch.Tensor:
            use(batch, states)
            return states.new_zeros(())

        with torch.no_grad():
            self._run(batches, nothing, forward_only=True)

    def run_backward(
        self, batches: MicroBatches, gradient_of: Callable[[MicroBatch, torch.Tensor], torch.Tensor]
    ) -> None:
        def with_that_gradient(batch: MicroBatch, states: torch.Tensor) -> torch.Tensor:
            return (states * gradient_of(batch, states)).sum()

        self.replica.zero_grad_buffer()
        self._run(batches, with_that_gradient, forward_only=False)
        # Sums over the replicas, over both ends of tied embeddings, and for norms over the tensor-parallel ranks.
        finalize_model_grads([self.replica])

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.stage.logits(states)
        return logits

    def _run(self, batches: MicroBatches, loss_of: _LossOf, *, forward_only: bool) -> None:
        def loss(batch: MicroBatch, output: torch.Tensor) -> tuple[torch.Tensor, int, None]:
            """Megatron also takes a count of tokens, and a report. We have no use for either."""
            return loss_of(batch, output[batch.places, 0]), 0, None

        def forward(remaining: Iterator[MicroBatch], replica: torch.nn.Module) -> tuple[torch.Tensor, object]:
            assert self.tree
            batch = next(remaining)
            tree = self.tree(batch.pack, {0}, self._device)
            return replica(tree, self.checkpoints_activations), partial(loss, batch)

        if len(batches):
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(batches),
                model=self.replica,
                num_microbatches=len(batches),
                # The stages tell each other the real length.
                seq_length=0,
                micro_batch_size=1,
                forward_only=forward_only,
            )


def _role(layout: MegatronLayout) -> Role:
    stages = layout.pipeline_parallel
    return Role(
        replica=parallel_state.get_data_parallel_rank(),
        replicas=parallel_state.get_data_parallel_world_size(),
        reports=parallel_state.is_pipeline_last_stage() and parallel_state.get_tensor_model_parallel_rank() == 0,
        micro_batches=_MICRO_BATCHES_PER_STAGE * stages if stages > 1 else 1,
    )


def _footprint(pretrained: Pretrained, layout: MegatronLayout, dtype: torch.dtype) -> Footprint:
    """A stage has fewer layers, but the first holds as many micro-batches at once as there are stages."""
    whole = Footprint.of(pretrained.module.config, dtype.itemsize)
    parts = layout.tensor_parallel
    return replace(whole, activations=whole.activations // parts, layer_input=whole.layer_input // parts)
