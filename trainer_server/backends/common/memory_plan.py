"""How large a micro-batch may be, and whether activations are computed twice. No tensors, no I/O."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# More tokens than this make a pass no faster.
_MOST_TOKENS = 16384
# On a CPU, small micro-batches reuse their memory and so are faster, but each must hold several sequences to share
# their prompt.
_FEWEST_CPU_TOKENS = 1024
_MOST_CPU_TOKENS = 4096
_CPU_SEQUENCES = 4
# Below this a GPU waits for the host, so computing activations twice is the lesser cost.
_EFFICIENT_TOKENS = 4096
_FEWEST_TOKENS = 256
_MOST_ROWS = 8192
_CPU_ROWS = 512
_FEWEST_ROWS = 32
# Of the free memory. The rest is for what the estimates miss, and for the allocator's gaps.
_LAYERS_SHARE = 0.65
_LOGITS_SHARE = 0.15
# Logits, log-probs and their gradients.
_BYTES_PER_LOGIT = 16


@dataclass(frozen=True)
class Footprint:
    """Estimates in bytes."""

    layers: int
    # What one token leaves in one layer for the backward pass, and what it leaves there under checkpointing.
    activations: int
    layer_input: int
    row_of_logits: int

    @classmethod
    def of(cls, config: "PreTrainedConfig", itemsize: int) -> "Footprint":
        hidden = config.hidden_size
        mlp = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 4 * hidden
        experts = getattr(config, "num_experts_per_tok", None) or 1
        heads = getattr(config, "num_attention_heads", 1)
        attention = heads * (getattr(config, "head_dim", None) or hidden // heads)
        values = 8 * hidden + 8 * attention + experts * (4 * mlp + 2 * hidden)
        return cls(config.num_hidden_layers, values * itemsize, 4 * hidden, config.vocab_size * _BYTES_PER_LOGIT)


@dataclass(frozen=True)
class MemoryPlan:
    tokens: int
    checkpointing: bool
    # Of logits.
    rows: int

    @classmethod
    def within(
        cls, free_bytes: int | None, footprint: Footprint, longest: int, checkpointing: bool | None
    ) -> "MemoryPlan":
        """`free_bytes` is None on a CPU, and `checkpointing` None where the user has left it open."""
        if free_bytes is None:
            tokens = min(max(_CPU_SEQUENCES * longest, _FEWEST_CPU_TOKENS), _MOST_CPU_TOKENS)
            return cls(tokens, bool(checkpointing), _CPU_ROWS)
        room = int(free_bytes * _LAYERS_SHARE)
        tokens = room // (footprint.layers * footprint.activations)
        if checkpointing is None:
            checkpointing = tokens < max(longest, _EFFICIENT_TOKENS)
        if checkpointing:
            tokens = room // (footprint.layers * footprint.layer_input + 2 * footprint.activations)
        rows = int(free_bytes * _LOGITS_SHARE) // footprint.row_of_logits
        return cls(
            min(max(tokens, _FEWEST_TOKENS), _MOST_TOKENS), checkpointing, min(max(rows, _FEWEST_ROWS), _MOST_ROWS)
        )

    def smaller(self, longest: int, may_checkpoint: bool) -> "MemoryPlan | None":
        """What to try after memory ran out, or None if nothing is left. A sequence is never split."""
        rows = max(self.rows // 2, _FEWEST_ROWS)
        if self.tokens > longest:
            return replace(self, tokens=max(self.tokens // 2, longest), rows=rows)
        if may_checkpoint and not self.checkpointing:
            return replace(self, checkpointing=True)
        return replace(self, rows=rows) if rows < self.rows else None

    def at_most(self, other: "MemoryPlan | None") -> "MemoryPlan":
        if other is None:
            return self
        return MemoryPlan(
            min(self.tokens, other.tokens), self.checkpointing or other.checkpointing, min(self.rows, other.rows)
        )

    def __str__(self) -> str:
        checkpointing = "on" if self.checkpointing else "off"
        return f"micro-batches of {self.tokens} tokens and activation checkpointing {checkpointing}"
