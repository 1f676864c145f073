"""Named tensors to a folder that engines load, holding one file's worth of them at a time."""

import shutil
from pathlib import Path

import safetensors.torch
import torch

from ng_core.jsontext import Json, dumps
from ng_core.modeling.shared_tensors import NamedTensors

_FILE_BYTES = 4 * 10**9


def write_weights(folder: Path, tensors: NamedTensors, config: Json, is_adapter: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config_file = folder / ("adapter_config.json" if is_adapter else "config.json")
    config_file.write_bytes(dumps(config))
    file_of: dict[str, str] = {}
    held: dict[str, torch.Tensor] = {}
    held_bytes = 0

    def write(file: str) -> None:
        safetensors.torch.save_file(held, folder / file, {"format": "pt"})
        # safetensors makes its files private, whatever the umask, and the sampler may run as another user.
        shutil.copymode(config_file, folder / file)
        file_of.update(dict.fromkeys(held, file))
        held.clear()

    for name, tensor in tensors:
        if held_bytes >= _FILE_BYTES and not is_adapter:
            write(f"model-{len(file_of):06}.safetensors")
            held_bytes = 0
        # A copy, because safetensors refuses tensors that share memory.
        held[name] = tensor.to("cpu", copy=True).contiguous()
        held_bytes += tensor.nbytes
    if not file_of:
        write("adapter_model.safetensors" if is_adapter else "model.safetensors")
        return
    write(f"model-{len(file_of):06}.safetensors")
    (folder / "model.safetensors.index.json").write_bytes(dumps({"metadata": {}, "weight_map": file_of}))
