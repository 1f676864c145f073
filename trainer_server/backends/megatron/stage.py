"""This rank's part of the model: Megatron's layers, with attention over a pack's prefix tree."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear, pad, silu
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from ng_core.modeling.attention import AttentionShape
from ng_core.protocol.errors import UsageError
from trainer_server.backends.common.tree_attention import Tree
from trainer_server.backends.megatron.config import MegatronLayout
from trainer_server.backends.megatron.conversion import Reader, Weight
from trainer_server.backends.megatron.library import (
    GPTModel,
    TransformerBlockSubmodules,
    TransformerConfig,
    get_gpt_layer_local_spec,
    get_num_layers_to_build,
    parallel_state,
    tensor_parallel,
)
from trainer_server.backends.megatron.pretrained import Pretrained

_IN_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
_IN_EXPERT = re.compile(r"mlp\.experts\.local_experts\.(\d+)\.(.+)")


class Stage(GPTModel):  # type: ignore[misc]
    """Its weights are unset until they are loaded."""

    def __init__(
        self, pretrained: Pretrained, layout: MegatronLayout, dtype: torch.dtype, device: torch.device
    ) -> None:
        model = pretrained.architecture
        config = _transformer_config(pretrained, layout, dtype)
        # transformers' own frequencies, however it scales them.
        rotary = type(pretrained.module.model.rotary_emb)(pretrained.module.config)
        # YaRN lengthens both queries and keys.
        scale = model.head_size**-0.5 * rotary.attention_scaling**2
        parts = layout.tensor_parallel
        shape = AttentionShape(
            model.heads // parts, model.kv_heads // parts, model.head_size, model.head_size, scale, window=0, softcap=0
        )
        super().__init__(
            config=config,
            transformer_layer_spec=_block(config, shape),
            vocab_size=math.ceil(model.vocabulary_size / parts) * parts,
            max_sequence_length=pretrained.module.config.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=model.is_tied,
            position_embedding_type="none",
        )
        self.to(device)
        self.architecture = model
        self.attention_shape = shape
        self._layout = layout
        self._frequencies = rotary.inv_freq.to(device, torch.float32)
        self._checkpoints_activations = False
        self.weights = {parameter: self._weight_of(name) for name, parameter in self.named_parameters()}
        for layer in self.decoder.layers:
            layer.forward = partial(self._run_layer, layer.forward)

    def forward(self, tree: Tree, checkpoints_activations: bool) -> torch.Tensor:
        """Return [token, 1, hidden] for this rank's stretch of the row, or on the last stage for all of it."""
        self._checkpoints_activations = checkpoints_activations
        # Between the matrices, each tensor-parallel rank has as many tokens.
        padding = (0, -tree.ids.shape[1] % self._layout.tensor_parallel)
        positions = pad(tree.positions, padding)
        angles = positions[0, :, None, None, None].float() * self._frequencies
        embedded = (
            self.embedding(input_ids=pad(tree.ids, padding), position_ids=positions) if self.pre_process else None
        )
        # Megatron hands the mask to the attention as it is.
        states: torch.Tensor = self.decoder(embedded, attention_mask=tree, rotary_pos_emb=angles.repeat(1, 1, 1, 2))
        if self.post_process and self.config.sequence_parallel:
            states = tensor_parallel.gather_from_sequence_parallel_region(states, tensor_parallel_output_grad=False)
        return states

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """[row, hidden] to [row, vocabulary], on every tensor-parallel rank of the last stage."""
        weight = self.shared_embedding_or_output_weight() if self.architecture.is_tied else self.output_layer.weight
        own = linear(tensor_parallel.copy_to_tensor_model_parallel_region(states), weight)
        logits: torch.Tensor = tensor_parallel.gather_from_tensor_model_parallel_region(own)
        return logits[:, : self.architecture.vocabulary_size]

    def load(self, read: Reader) -> None:
        for parameter, weight in self.weights.items():
            weight.fill(parameter.detach(), read, self.architecture)

    def _weight_of(self, name: str) -> Weight:
        part = parallel_state.get_tensor_model_parallel_rank()
        if not (in_layer := _IN_LAYER.fullmatch(name)):
            return Weight(name, part=part, parts=self._layout.tensor_parallel)
        layer = self.decoder.layers[int(in_layer[1])]
        number = layer.layer_number - 1
        if not (in_expert := _IN_EXPERT.fullmatch(in_layer[2])):
            return Weight(in_layer[2], number, part=part, parts=self._layout.tensor_parallel)
        expert = layer.mlp.local_expert_indices[int(in_expert[1])]
        part = parallel_state.get_expert_tensor_parallel_rank()
        return Weight(f"mlp.{in_expert[2]}", number, expert, part, self._layout.expert_tensor_parallel)

    def _run_layer(self, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Megatron's own recomputation takes only tensors, and can't be turned on for one step."""
        if not (self._checkpoints_activations and torch.is_grad_enabled()):
            return forward(*args, **options)
        # A rank that stopped early would leave the others waiting in the layer's last exchange.
        with set_checkpoint_early_stop(False):
            return checkpoint(forward, *args, use_reentrant=False, **options)


class _Norm(torch.nn.RMSNorm):
    """Megatron's own refuses sequence parallelism, unless it comes from Transformer Engine."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        # This has its gradient summed over the ranks that share the sequence.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class _TreeAttention(torch.nn.Module):
    def __init__(self, shape: AttentionShape, **_: object) -> None:
        super().__init__()
        self._shape = shape

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, tree: Tree, **_: object
    ) -> torch.Tensor:
        """[token, 1, head, channel] to [token, 1, head x channel]."""
        length = tree.ids.shape[1]
        heads_first = [tensor[:length].permute(1, 2, 0, 3).contiguous() for tensor in (query, key, value)]
        output = tree.attend(heads_first[0], heads_first[1], heads_first[2], self._shape)
        return pad(output.permute(2, 0, 1, 3).flatten(2), (0, 0, 0, 0, 0, len(query) - length))


def _block(config: TransformerConfig, shape: AttentionShape) -> TransformerBlockSubmodules:
    layer = get_gpt_layer_local_spec(
        num_experts=config.num_moe_experts,
        moe_grouped_gemm=False,
        qk_layernorm=config.qk_layernorm,
        normalization="RMSNorm",
    )
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = _Norm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = partial(_TreeAttention, shape)
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = _Norm
    return TransformerBlockSubmodules(layer_specs=[layer] * get_num_layers_to_build(config), layer_norm=_Norm)


def _transformer_config(pretrained: Pretrained, layout: MegatronLayout, dtype: torch.dtype) -> TransformerConfig:
    model = pretrained.architecture
    theirs = pretrained.module.config
    stages = layout.pipeline_parallel
    sizes = {
        "num_layers": model.layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_size,
        "ffn_hidden_size": model.mlp_size,
    }
    layers = {
        "normalization": "RMSNorm",
        "layernorm_epsilon": theirs.rms_norm_eps,
        "qk_layernorm": model.has_qk_norms,
        "gated_linear_unit": True,
        "activation_func": silu,
        "add_bias_linear": False,
        "add_qkv_bias": model.has_qkv_bias,
        # The sampler has none either.
        "hidden_dropout": 0,
        "attention_dropout": 0,
    }
    experts = {
        "num_moe_experts": model.experts,
        "moe_ffn_hidden_size": model.mlp_size,
        "moe_router_topk": getattr(theirs, "num_experts_per_tok", None),
        "moe_router_pre_softmax": not getattr(theirs, "norm_topk_prob", True),
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
    }
    parallelism = {
        "tensor_model_parallel_size": layout.tensor_parallel,
        "sequence_parallel": layout.tensor_parallel > 1,
        "pipeline_model_parallel_size": stages,
        "num_layers_in_last_pipeline_stage": model.layers_of_last_stage(stages) if model.layers % stages else None,
        "expert_model_parallel_size": layout.expert_parallel,
        "expert_tensor_parallel_size": layout.expert_tensor_parallel,
        # Packs differ in length, and only this dispatcher allows that.
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",
    }
    try:
        return TransformerConfig(
            **(sizes | layers | parallelism | (experts if model.experts else {})),
            params_dtype=dtype,
            pipeline_dtype=dtype,
            bf16=dtype == torch.bfloat16,
            perform_initialization=False,
            # Then nothing is averaged over micro-batches or replicas. Each token carries its own weight.
            calculate_per_token_loss=True,
        )
    except ValueError as error:
        raise UsageError(f"Megatron refuses this model: {error}") from None
