"""A language model as a step's passes see it, however it is spread over the ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from ng_core.modeling.attention import AttentionShape
from ng_core.modeling.compiling import compiled_when_called
from ng_core.modeling.masks import ruled_out
from trainer_server.backends.common.memory_plan import Footprint
from trainer_server.backends.common.micro_batch import MicroBatch, MicroBatches, Rows, Stretch
from trainer_server.backends.common.tree_attention import Tree

# Its probability is exactly 0. Minus infinity would make the entropy 0 times infinity.
_RULED_OUT = -1e9


@dataclass(frozen=True)
class Role:
    """A rank's place among the replicas of the model, which share out a mini-batch."""

    replica: int
    replicas: int
    # Whether this is the one rank of its replica whose results are counted.
    reports: bool = True
    # What the sum of the replicas' gradients is divided by.
    gradient_divisor: int = 1
    # How many micro-batches keep one replica busy.
    micro_batches: int = 1


class Network(torch.nn.Module):
    """A pass gives states for a micro-batch's places. Logits follow only where there is loss, a stretch at a time."""

    def __init__(self, dtype: torch.dtype, footprint: Footprint, role: Role) -> None:
        super().__init__()
        self.dtype = dtype
        self.footprint = footprint
        self.role = role
        # Without a tree, a micro-batch is one sequence, and all of its logits are held at once.
        self.tree: type[Tree] | None = None
        self.attention_shapes: list[AttentionShape] = []
        self.is_compiled = False
        self.checkpoints_activations = False
        self._compiled_score = compiled_when_called(self._score)

    def run_forward(self, batches: MicroBatches, use: Callable[[MicroBatch, torch.Tensor], None]) -> None:
        """Call `use` with the states of each, without a gradient, on the ranks that have the head."""
        raise NotImplementedError

    def run_backward(
        self, batches: MicroBatches, gradient_of: Callable[[MicroBatch, torch.Tensor], torch.Tensor]
    ) -> None:
        """Replace the parameters' gradients. `gradient_of` gives that of the states, and adds the head's itself."""
        raise NotImplementedError

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """Return [row, vocabulary]."""
        raise NotImplementedError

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
