"""Which transformers models Megatron computes exactly, their sizes, and whether a layout fits them. No I/O."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from ng_core.protocol.errors import UsageError
from trainer_server.backends.megatron.config import MegatronLayout

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe")
# Those whose frequencies do not depend on the sequence's length.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    # That of one expert, if it has experts.
    mlp_size: int
    vocabulary_size: int
    experts: int
    has_qkv_bias: bool
    has_qk_norms: bool
    is_tied: bool

    @classmethod
    def of(cls, config: "PreTrainedConfig", model_name: str) -> Self:
        if problem := next(_unknown_features(config), None):
            raise UsageError(f"Megatron can't hold '{model_name}': {problem}. The torch back end can train it")
        has_experts = config.model_type == "qwen3_moe"
        return cls(
            layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            mlp_size=config.moe_intermediate_size if has_experts else config.intermediate_size,
            vocabulary_size=config.vocab_size,
            experts=config.num_experts if has_experts else 0,
            has_qkv_bias=config.model_type == "qwen2",
            has_qk_norms=config.model_type.startswith("qwen3"),
            is_tied=config.tie_word_embeddings,
        )

    def layers_of_last_stage(self, stages: int) -> int:
        return self.layers - (stages - 1) * math.ceil(self.layers / stages)

    def require_fit(self, layout: MegatronLayout) -> None:
        if layout.expert_parallel > 1 and not self.experts:
            raise UsageError("megatron.expert_parallel: this model has no experts")
        mlp_parts = layout.expert_tensor_parallel if self.experts else layout.tensor_parallel
        divisions = (
            ("tensor_parallel", layout.tensor_parallel, self.kv_heads, "key-value heads"),
            ("tensor_parallel", mlp_parts, self.mlp_size, "channels in each MLP"),
            ("expert_parallel", layout.expert_parallel, self.experts, "experts"),
        )
        for name, parts, size, unit in divisions:
            if size % parts:
                raise UsageError(f"megatron.{name}: {parts} does not divide the model's {size} {unit}")
        if self.layers_of_last_stage(layout.pipeline_parallel) < 1:
            stages = layout.pipeline_parallel
            raise UsageError(
                f"megatron.pipeline_parallel: {self.layers} layers leave the last of {stages} stages empty"
            )


def _unknown_features(config: "PreTrainedConfig") -> Iterator[str]:
    if config.model_type not in _MODEL_TYPES:
        yield f"its model_type is {config.model_type}, and not one of {', '.join(_MODEL_TYPES)}"
        return
    if not type(config).__module__.startswith("transformers."):
        yield "it has code of its own"
    if getattr(config, "quantization_config", None):
        yield "it is quantized"
    if config.hidden_act != "silu":
        yield f"its activation is {config.hidden_act}"
    if (rope := config.rope_parameters.get("rope_type", "default")) not in _ROPE_TYPES:
        yield f"its rope_type is {rope}"
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        yield "it has a partial_rotary_factor"
    for name in ("mlp_bias", "use_sliding_window", "mlp_only_layers"):
        if getattr(config, name, None):
            yield f"it sets {name}"
    if config.model_type != "qwen2" and config.attention_bias:
        yield "it sets attention_bias"
    if getattr(config, "decoder_sparse_step", 1) != 1:
        yield "only some of its layers have experts"
