"""A model's log-probs for the tokens of a micro-batch, with logits only where there is loss, a stretch at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ng_core.modeling.attention import AttentionShape
from ng_core.modeling.compiling import compiled_when_called
from ng_core.modeling.head import Head
from ng_core.modeling.language_model import decoder_layers
from ng_core.modeling.masks import ruled_out
from ng_core.modeling.vision.processor import PictureProcessor
from ng_core.modeling.vision.seeing import SeeingModel
from ng_core.protocol.errors import UsageError
from trainer_server.backends.torch.language_model.micro_batch import MicroBatch, Rows, Stretch
from trainer_server.backends.torch.language_model.packing import Pack
from trainer_server.backends.torch.language_model.pictures import keep_ranks_in_step, states_with_pictures
from trainer_server.backends.torch.language_model.tree_attention import Tree

# Its probability is exactly 0. Minus infinity would make the entropy 0 times infinity.
_RULED_OUT = -1e9


class Scorer(torch.nn.Module):
    """It starts on the path that any model can take. `fast_paths` moves it to those that this one can."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, pictures: PictureProcessor | None = None) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        self._head = Head(model)
        self._seeing = SeeingModel(model, pictures) if pictures else None
        keep_ranks_in_step(model)
        # Without a tree, a micro-batch is one sequence, and all of its logits are held at once.
        self.tree: type[Tree] | None = None
        self.attention_shapes: list[AttentionShape] = []
        self.is_compiled = False
        self.checkpoints_activations = False
        self._compiled_score = compiled_when_called(self._score)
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

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        with self._precision(states.device):
            return self._head(states) if self.tree else states

    def logprobs(self, states: torch.Tensor, stretch: Stretch, entropy_grad: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Of each of the stretch's tokens, and the entropy where each was drawn."""
        score = self._compiled_score if self.is_compiled else self._score
        if len(stretch.rows) > 1 and torch.is_grad_enabled():
            # The objective needs all of a sequence before any of it has a gradient, so logits are computed twice.
            score = partial(checkpoint, score, use_reentrant=False)

        def of(rows: Rows) -> torch.Tensor:
            limits = (rows.masks, rows.kept_ids)
            scores: torch.Tensor = score(states[rows.states], rows.ids, rows.temperatures, *limits, entropy_grad)
            return scores[:, rows.of_tokens]

        logprobs, entropy = torch.cat([of(rows) for rows in stretch.rows], dim=1)
        return logprobs, entropy

    def all_logprobs(self, batch: MicroBatch) -> list[torch.Tensor]:
        return self.for_each_stretch(batch, lambda states, stretch: self.logprobs(states, stretch, False)[0])

    def for_each_stretch(
        self, batch: MicroBatch, function: Callable[[torch.Tensor, Stretch], torch.Tensor]
    ) -> list[torch.Tensor]:
        """Apply a function of the states, without a gradient."""
        with torch.no_grad():
            states = self(batch)
            results = [function(states, stretch) for stretch in batch.stretches]
        if isinstance(self, FSDPModule):  # FSDP2 otherwise leaves this to the backward pass.
            self.reshard()
        return results

    def _states_with_pictures(self, pack: Pack, device: torch.device) -> torch.Tensor:
        if not self._seeing:
            raise UsageError("the episodes have pictures, but the trainer's model has no image processor")
        if not self.tree:
            raise UsageError("this model is trained one sequence at a time, which is without pictures; see the log")
        windows = {shape.window for shape in self.attention_shapes}
        return states_with_pictures(self._seeing, pack, self.tree, windows, device, self.checkpoints_activations)

    def _score(
        self,
        states: torch.Tensor,
        ids: torch.Tensor,
        temperatures: torch.Tensor | None,
        masks: torch.Tensor | None,
        kept_ids: torch.Tensor | None,
        entropy_grad: bool,
    ) -> torch.Tensor:
        """[2, row]: the log-probs of the ids, and the entropies."""
        logits = self.logits(states).float()
        if temperatures is not None:
            logits = logits / temperatures
        if masks is not None:
            logits = logits.masked_fill(ruled_out(masks, logits.shape[1]), _RULED_OUT)
        if kept_ids is not None:
            is_kept = torch.zeros_like(logits, dtype=torch.bool).scatter(1, kept_ids.clamp(min=0), True)
            logits = logits.where(is_kept | (kept_ids[:, :1] < 0), _RULED_OUT)
        logprobs = logits.log_softmax(dim=1)
        spread = logprobs if entropy_grad else logprobs.detach()
        entropy = -(spread.exp() * spread).sum(dim=1)
        return torch.stack([-torch.nn.functional.nll_loss(logprobs, ids, reduction="none"), entropy])

    def _run_layer(self, plain: Callable[..., Any], compiled: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """transformers' own checkpointing needs training mode, whose dropout the sampler does not have."""
        forward = compiled if self.is_compiled else plain
        if self.checkpoints_activations and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **options)
        return forward(*args, **options)

    def _precision(self, device: torch.device) -> torch.autocast:
        is_half = self.dtype != torch.float32
        return torch.autocast(device.type, self.dtype if is_half else torch.bfloat16, enabled=is_half)
