"""What is done with a transformers model's structure, whichever back end holds its weights."""

import copy
from collections import deque
from pathlib import Path

import torch
from transformers import PreTrainedModel

from ng_core.modeling.language_model import as_checkpoint, decoder_layers
from ng_core.modeling.shared_tensors import NamedTensors
from trainer_server.distributed import sharding
from trainer_server.weight_sync.files import write_tensors


def save_model(model: PreTrainedModel, tensors: NamedTensors, dtype: torch.dtype, folder: Path) -> None:
    """Write what `from_pretrained` loads, with these tensors of the module. Every rank must call this."""
    if sharding.rank() > 0:
        deque(tensors, maxlen=0)
        return
    save_settings(model, dtype, folder)
    write_tensors(folder, as_checkpoint(model, tensors))


def save_settings(model: PreTrainedModel, dtype: torch.dtype, folder: Path) -> None:
    """Write its config, its generation config, and its own code if it has any."""
    model.save_pretrained(folder, state_dict={})
    # That has noted the precision of `model`, in which the weights would then be loaded.
    config = copy.deepcopy(model.config)
    config.dtype = config.get_text_config().dtype = dtype
    config.save_pretrained(folder)


def active_parameters(model: PreTrainedModel) -> int:
    """Those that each token is multiplied by: no embedding that is only looked up, and only its own experts."""
    config = model.config.get_text_config()
    count: int = model.get_output_embeddings().weight.numel()
    for layer in decoder_layers(model):
        for weight in layer.parameters():
            is_experts = weight.dim() == 3 and getattr(config, "num_experts_per_tok", None)
            count += weight[0].numel() * config.num_experts_per_tok if is_experts else weight.numel()
    return count
