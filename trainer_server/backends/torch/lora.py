"""Which layers LoRA adapts, and a model's weights with the adapter merged in."""

from collections.abc import Container

import torch
from transformers.pytorch_utils import Conv1D

from ng_core.modeling.language_model import distinct_state
from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.protocol.errors import UsageError, did_you_mean
from trainer_server.distributed import sharding
from trainer_server.policy_config import Lora


def adapted_layers(
    model: torch.nn.Module, lora: Lora, frozen: Container[torch.nn.Module], head: torch.nn.Module | None
) -> list[str]:
    """Return their whole names."""
    linear = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)}
    linear = {name: module for name, module in linear.items() if module not in frozen}
    if lora.target_modules == "all-linear":
        return [name for name, module in linear.items() if module is not head]
    names = []
    for target in lora.target_modules:
        if not (found := [name for name in linear if f".{name}".endswith(f".{target}")]):
            hint = did_you_mean(target, {name.rpartition(".")[2] for name in linear})
            if any(parameter.dim() == 3 and ".experts." in name for name, parameter in model.named_parameters()):
                hint = f". Its experts are fused, and LoRA can't adapt those{hint}"
            raise UsageError(f"lora.target_modules: the model has no linear layer '{target}'{hint}")
        names += found
    return names


def merged_tensors(model: torch.nn.Module, dtype: torch.dtype) -> NamedTensors:
    """Under the module's names. LoRA is merged into copies: merging in place would wear the base down."""
    state = distinct_state(model)
    adapted = {name.partition(".base_layer.")[0] for name in state if ".base_layer." in name}
    for name, tensor in state.items():
        if name.partition(".lora_")[0] in adapted:
            continue
        owner, wrapped, leaf = name.partition(".base_layer.")
        full = sharding.whole(tensor.detach())
        if wrapped and leaf == "weight":
            with torch.no_grad():
                delta = model.get_submodule(owner).get_delta_weight("default")  # type: ignore[operator]
            full = full.float() + sharding.whole(delta)
        yield name.replace(".base_layer.", "."), full.to(dtype) if full.is_floating_point() else full
