"""AdamW's state in a checkpoint, which any number of ranks of either back end can read whatever wrote it.

Several ranks write a safetensors file each. torch.distributed.checkpoint does the same, but its ranks unpickle the
plans that they send each other.
"""

from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file

from ng_core.jsontext import Json
from ng_core.modeling.stored_tensors import StoredTensor, tensors_in
from ng_core.protocol.errors import UsageError
from trainer_server.distributed import sharding

MOMENTS = ("exp_avg", "exp_avg_sq")
SHARDS = "optimizer"
_STATE = "optimizer.pt"


def first_state(parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return what AdamW would make at its first step, so that a checkpoint has something to be read into."""
    return {"step": torch.zeros((), device=parameter.device)} | {name: torch.zeros_like(parameter) for name in MOMENTS}


def write_state(state: Json, folder: Path) -> None:
    if sharding.rank() == 0:
        torch.save(state, folder / _STATE)


def read_state(folder: Path) -> Json:
    return torch.load(folder / _STATE, map_location="cpu", weights_only=True, mmap=True)  # type: ignore[no-any-return]


def save_shards(own_rows: dict[str, torch.Tensor], folder: Path) -> None:
    """The names are `PARAMETER.exp_avg` and so on. A tensor's rows follow each other in the order of the ranks."""
    (folder / SHARDS).mkdir(parents=True, exist_ok=True)
    if own_rows:
        save_file(own_rows, folder / SHARDS / f"rank_{sharding.rank():05}.safetensors")


def is_distributed_checkpoint(folder: Path) -> bool:
    """Several ranks wrote one in format 1."""
    return (folder / SHARDS / ".metadata").exists()


class SavedMoments:
    """Only what is asked for is read."""

    def __init__(self, state: Json, folder: Path, parameters: list[str]) -> None:
        self._pieces: dict[str, list[StoredTensor | torch.Tensor]] = defaultdict(list)
        if "optimizer" in state:
            # One process wrote it, by the parameters' numbers.
            saved = state["optimizer"]["state"]
            is_same = len(saved) == len(parameters)
            for number, name in enumerate(parameters if is_same else ()):
                self._pieces |= {f"{name}.{part}": [tensor] for part, tensor in saved[number].items()}
        for path in sorted((folder / SHARDS).glob("rank_*.safetensors")):
            for name, tensor in tensors_in(path).items():
                self._pieces[name].append(tensor)
        if {name.rpartition(".")[0] for name in self._pieces} != set(parameters):
            raise UsageError(f"{folder} has trained other weights, so freeze_vision_tower must stay as it was")

    def scalar(self, name: str) -> torch.Tensor:
        return self._pieces[name][0][...]

    def rows(self, name: str, start: int, stop: int, of_all: int) -> torch.Tensor:
        pieces = self._pieces[name]
        if (size := sum(piece.shape[0] for piece in pieces)) != of_all:
            raise ValueError(f"the optimizer's files hold {size} rows of {name}, which has {of_all}")
        parts = []
        for piece in pieces:
            if start < piece.shape[0] and stop > 0:
                parts.append(piece[max(start, 0) : stop])
            start -= piece.shape[0]
            stop -= piece.shape[0]
        return torch.cat(parts)
