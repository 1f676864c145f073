"""What is done with a transformers model's structure, whichever back end holds its weights."""

import copy
import json
from collections import deque
from pathlib import Path

import torch
from transformers import PreTrainedModel

from ng_core.jsontext import Json, loads
from ng_core.modeling.language_model import as_checkpoint, decoder_layers, optional_file
from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.modeling.source import ModelSource
from trainer_server.distributed import sharding
from trainer_server.weight_sync.files import write_tensors

_CONFIG = "config.json"


def stored_config(source: ModelSource) -> Json:
    """Return its config.json as it is written. Read it at the start, because a checkpoint may be pruned later."""
    file = optional_file(source, _CONFIG)
    assert file
    return dict(loads(file.read_bytes()))


def write_config(config: Json, folder: Path) -> None:
    (folder / _CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def save_model(model: PreTrainedModel, original: Json, tensors: NamedTensors, dtype: torch.dtype, folder: Path) -> None:
    """Write what `from_pretrained` loads, with these tensors of the module. Every rank must call this."""
    if sharding.rank() > 0:
        deque(tensors, maxlen=0)
        return
    save_settings(model, original, dtype, folder)
    write_tensors(folder, as_checkpoint(model, tensors))


def save_settings(model: PreTrainedModel, original: Json, dtype: torch.dtype, folder: Path) -> None:
    """Write its config, its generation config, and its own code if it has any. `original` is its `stored_config`."""
    model.save_pretrained(folder, state_dict={})
    # That has noted the precision of `model`, in which the weights would then be loaded.
    config = copy.deepcopy(model.config)
    config.dtype = config.get_text_config().dtype = dtype
    config.save_pretrained(folder)
    saved = loads((folder / _CONFIG).read_bytes())
    _restore_rope_keys(_text_part(saved), _text_part(original))
    write_config(saved, folder)


def _text_part(config: Json) -> Json:
    """A model that sees may keep its language model's settings one level down."""
    return config.get("text_config") or config


def _restore_rope_keys(saved: Json, original: Json) -> None:
    """Put the original's settings of RoPE back into `saved`, under their older names, such as `rope_theta`.

    transformers 5 saves them only inside `rope_parameters`. transformers 4 does not look there, and takes its defaults.
    """
    for key in sorted(original.keys() - saved.keys()):
        if "rope" in key or "rotary" in key:
            saved[key] = original[key]
    # On loading, `rope_scaling` overrides `rope_parameters`. We may have trained with other factors of LongRoPE than
    # the original's, so it takes its values from there.
    if scaling := saved.get("rope_scaling"):
        trained = saved.get("rope_parameters") or {}
        saved["rope_scaling"] = {key: trained.get(key, value) for key, value in scaling.items()}


def active_parameters(model: PreTrainedModel) -> int:
    """Those that each token is multiplied by: no embedding that is only looked up, and only its own experts."""
    config = model.config.get_text_config()
    count: int = model.get_output_embeddings().weight.numel()
    for layer in decoder_layers(model):
        for weight in layer.parameters():
            is_experts = weight.dim() == 3 and getattr(config, "num_experts_per_tok", None)
            count += weight[0].numel() * config.num_experts_per_tok if is_experts else weight.numel()
    return count
