"""An optimizer's state as a safetensors file for each rank, which any other number of ranks can read.

torch.distributed.checkpoint does the same, but its ranks unpickle the plans that they send each other.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from trainer_server.distributed import sharding


def save_shards(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    own_rows = {name: sharding.local(tensor) for name, tensor in tensors.items()}
    save_file(own_rows, folder / f"rank_{sharding.rank():05}.safetensors")


def load_shards(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """Fill this rank's part of each tensor."""
    with ExitStack() as opened:
        files = [opened.enter_context(safe_open(path, "pt")) for path in sorted(folder.glob("rank_*.safetensors"))]
        for name, tensor in tensors.items():
            if tensor.dim() == 0:
                # A scalar is not sharded, so every file has it.
                tensor.copy_(files[0].get_tensor(name))
            else:
                _copy_rows([file.get_slice(name) for file in files], tensor, name)


def _copy_rows(pieces: list[Any], tensor: torch.Tensor, name: str) -> None:
    """The pieces are the whole tensor's rows in order. Only those that this rank holds are read."""
    sizes = [piece.get_shape()[0] for piece in pieces]
    if sum(sizes) != len(tensor):
        raise ValueError(f"the optimizer's files hold {sum(sizes)} rows of {name}, which has {len(tensor)}")
    own = sharding.local(tensor)
    own_start = sharding.first_row(tensor)
    piece_start = 0
    for piece, size in zip(pieces, sizes, strict=True):
        start = max(own_start, piece_start)
        end = min(own_start + len(own), piece_start + size)
        if start < end:
            own[start - own_start : end - own_start].copy_(piece[start - piece_start : end - piece_start])
        piece_start += size
