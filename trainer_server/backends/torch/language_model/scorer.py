"""A transformers model as a `Network`, whole or sharded by FSDP2."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ng_core.modeling.compiling import compiled_when_called
from ng_core.modeling.head import Head
from ng_core.modeling.language_model import decoder_layers
from ng_core.modeling.vision.processor import PictureProcessor
from ng_core.modeling.vision.seeing import SeeingModel
from ng_core.protocol.errors import UsageError
from trainer_server.backends.common.memory_plan import Footprint
from trainer_server.backends.common.micro_batch import MicroBatch, MicroBatches
from trainer_server.backends.common.network import Network, Role
from trainer_server.backends.common.packing import Pack
from trainer_server.backends.torch.language_model.pictures import keep_ranks_in_step, states_with_pictures
from trainer_server.distributed import sharding


class Scorer(Network):
    """It starts on the path that any model can take. `fast_paths` moves it to those that this one can."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, pictures: PictureProcessor | None = None) -> None:
        # FSDP2 takes the mean over ranks.
        role = Role(sharding.rank(), sharding.count(), gradient_divisor=sharding.count())
        super().__init__(dtype, Footprint.of(model.config.get_text_config(), dtype.itemsize), role)
        self.model = model
        self._head = Head(model)
        self._seeing = SeeingModel(model, pictures) if pictures else None
        keep_ranks_in_step(model)
        for layer in decoder_layers(model):
            layer.forward = partial(self._run_layer, layer.forward, compiled_when_called(layer.forward))

    def forward(self, batch: MicroBatch) -> torch.Tensor:
        """What `logprobs` needs for each of the micro-batch's places: hidden states, or without a tree, logits."""
        device = batch.places.device
        states: torch.Tensor  # [place, hidden] or [place, vocabulary]
        with self._precision(device):
            if any(sample.pictures for sample in batch.pack.samples):
                states = self._states_with_pictures(batch.pack, device)[batch.places]
            elif self.tree:
                tree = self.tree(batch.pack, {shape.window for shape in self.attention_shapes}, device)
                inputs = {"input_ids": tree.ids, "position_ids": tree.positions, "tree": tree}
                states = self.model.base_model(**inputs, use_cache=False).last_hidden_state[0, batch.places]
            else:
                ids = torch.tensor([batch.pack.ids], device=device)
                states = self.model(input_ids=ids, use_cache=False, logits_to_keep=batch.places).logits[0]
        # Even with LoRA on the head alone, because FSDP2 sums the head's gradients during the pass back from here.
        return states.requires_grad_(torch.is_grad_enabled())

    def run_forward(self, batches: MicroBatches, use: Callable[[MicroBatch, torch.Tensor], None]) -> None:
        for batch in batches:
            with torch.no_grad():
                use(batch, self(batch))
            if isinstance(self, FSDPModule):  # FSDP2 otherwise leaves this to the backward pass.
                self.reshard()

    def run_backward(
        self, batches: MicroBatches, gradient_of: Callable[[MicroBatch, torch.Tensor], torch.Tensor]
    ) -> None:
        self.zero_grad(set_to_none=False)
        for batch in batches:
            states = self(batch)
            states.backward(gradient_of(batch, states))

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        with self._precision(states.device):
            return self._head(states) if self.tree else states

    def _states_with_pictures(self, pack: Pack, device: torch.device) -> torch.Tensor:
        if not self._seeing:
            raise UsageError("the episodes have pictures, but the trainer's model has no image processor")
        if not self.tree:
            raise UsageError("this model is trained one sequence at a time, which is without pictures; see the log")
        windows = {shape.window for shape in self.attention_shapes}
        return states_with_pictures(self._seeing, pack, self.tree, windows, device, self.checkpoints_activations)

    def _run_layer(self, plain: Callable[..., Any], compiled: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """transformers' own checkpointing needs training mode, whose dropout the sampler does not have."""
        forward = compiled if self.is_compiled else plain
        if self.checkpoints_activations and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **options)
        return forward(*args, **options)

    def _precision(self, device: torch.device) -> torch.autocast:
        is_half = self.dtype != torch.float32
        return torch.autocast(device.type, self.dtype if is_half else torch.bfloat16, enabled=is_half)
