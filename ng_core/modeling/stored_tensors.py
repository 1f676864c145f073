"""A model's tensors in its files. Each is read only when it is asked for, and takes memory only while it is held."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ng_core.jsontext import loads
from ng_core.modeling.language_model import loading, optional_file
from ng_core.modeling.source import ModelSource


@dataclass(frozen=True)
class StoredTensor:
    """Indexing it reads that part."""

    path: Path
    name: str
    shape: tuple[int, ...]

    def __getitem__(self, index: Any) -> torch.Tensor:
        # The file is mapped anew each time, because a mapping keeps every page that has been read through it.
        with safe_open(self.path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(self.name)
        return tensor[index]


StoredTensors = dict[str, StoredTensor | torch.Tensor]


def tensors_in(path: Path) -> StoredTensors:
    if path.suffix != ".safetensors":
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: StoredTensor(path, name, tuple(file.get_slice(name).get_shape())) for name in names}
    except SafetensorError:
        raise ValueError(f"{path} is cut short or is no safetensors file") from None


def stored_tensors(source: ModelSource) -> StoredTensors:
    """Return them under the names that the files have. A model from the Hub is downloaded."""
    with loading(source):
        return {name: tensor for path in _weight_files(source) for name, tensor in tensors_in(path).items()}


def _weight_files(source: ModelSource) -> list[Path]:
    def required(name: str) -> Path:
        if (path := optional_file(source, name)) is None:
            raise OSError(f"its {name} is missing")
        return path

    for name in ("model.safetensors", "pytorch_model.bin"):
        if only := optional_file(source, name):
            return [only]
        if index := optional_file(source, f"{name}.index.json"):
            return [required(part) for part in sorted(set(loads(index.read_bytes())["weight_map"].values()))]
    raise OSError("it has no model.safetensors or pytorch_model.bin, and no index of either")
