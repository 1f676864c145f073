"""What we use of megatron-core. It is imported here alone, because that takes some care."""

import logging
import warnings

import torch

# Version 0.16 reads this name as it is imported, and never calls it. Newer releases of torch have dropped it.
if not hasattr(torch.jit, "script"):
    torch.jit.script = None  # type: ignore[attr-defined]
# It warns of deprecations that only we can act on, and that Transformer Engine and Apex are missing. We use neither.
logging.getLogger("megatron").setLevel(logging.ERROR)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
# Without Transformer Engine, the router of 0.16 reads this name though nothing has set it.
vars(moe_utils).setdefault("te_general_gemm", None)

__all__ = [
    "DistributedDataParallel",
    "DistributedDataParallelConfig",
    "DistributedOptimizer",
    "GPTModel",
    "OptimizerConfig",
    "TransformerBlockSubmodules",
    "TransformerConfig",
    "finalize_model_grads",
    "get_forward_backward_func",
    "get_gpt_layer_local_spec",
    "get_num_layers_to_build",
    "parallel_state",
    "tensor_parallel",
]
