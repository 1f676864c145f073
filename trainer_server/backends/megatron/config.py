"""The trainer's `megatron` block, and what that back end can't be combined with. No I/O."""

import math
from collections.abc import Iterator

from pydantic import Field

from ng_core.config.schema import Count, Section
from ng_core.config.tree import KeyPath
from ng_core.jsontext import Json

_ONLY_WITH_TORCH = ("lora", "embodied", "freeze_vision_tower")


class MegatronLayout(Section):
    """How the model is split. The ranks that are left over are data parallel."""

    tensor_parallel: Count = Field(
        default=1,
        description="Ranks that share each layer's matrices and the sequence. It must divide the model's key-value "
        "heads, and should stay within a node.",
    )
    pipeline_parallel: Count = Field(
        default=1, description="Stages of consecutive layers. If they can't be equal, the last one has fewer."
    )
    expert_parallel: Count = Field(
        default=1,
        description="Ranks of one stage that each hold some of the experts, whole. With 1, each expert is split by "
        "`tensor_parallel` instead.",
    )

    @property
    def expert_tensor_parallel(self) -> int:
        """Without expert parallelism, Megatron sums the experts' gradients as it does those of the other matrices."""
        return self.tensor_parallel if self.expert_parallel == 1 else 1

    @property
    def rank_multiple(self) -> int:
        return self.pipeline_parallel * math.lcm(self.tensor_parallel, self.expert_parallel)


def megatron_conflicts(layout: MegatronLayout, ranks: int, changed: Json) -> Iterator[tuple[KeyPath, str]]:
    """`changed` has the trainer's fields that are not at their defaults."""
    for name in _ONLY_WITH_TORCH:
        if name in changed:
            yield (name,), "needs `backend: torch`"
    if changed.get("dtype") == "float16":
        yield ("dtype",), "Megatron trains in bfloat16 or float32"
    if changed.get("compile") is True:
        yield ("compile",), "Megatron's layers are not compiled"
    if ranks % layout.rank_multiple:
        problem = f"this layout needs a multiple of {layout.rank_multiple} ranks, but ranks x nodes is {ranks}"
        yield ("megatron",), f"{problem}; set the trainer's ranks, or its placement"
