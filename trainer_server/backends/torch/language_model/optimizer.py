"""AdamW, and its state in a checkpoint, which any number of ranks can read whatever number wrote it."""

import warnings
from pathlib import Path

import torch

from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError
from trainer_server.backends.config import OptimizerConfig
from trainer_server.backends.torch.language_model.optimizer_shards import load_shards, save_shards
from trainer_server.distributed import sharding

_FILE = "optimizer.pt"
_SHARDS = "optimizer"


def adamw(parameters: dict[str, torch.nn.Parameter], config: OptimizerConfig) -> torch.optim.AdamW:
    optimizer = torch.optim.AdamW(
        parameters.items(), betas=config.adam_betas, weight_decay=config.weight_decay, fused=True
    )
    for parameter in parameters.values():
        # So that a step over skipped groups moves the weights as a pass over them would.
        parameter.grad = torch.zeros_like(parameter)
        # Made now, so that a checkpoint has something to be read into.
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
    return optimizer


def save_state(optimizer: torch.optim.AdamW, rest: Json, folder: Path) -> None:
    if sharding.count() == 1:
        rest = rest | {"optimizer": optimizer.state_dict()}
    else:
        save_shards(_tensors(optimizer), folder / _SHARDS)
    if sharding.rank() == 0:
        torch.save(rest, folder / _FILE)


def read_state(folder: Path) -> Json:
    return torch.load(folder / _FILE, map_location="cpu", weights_only=True, mmap=True)  # type: ignore[no-any-return]


def restore(optimizer: torch.optim.AdamW, state: Json, folder: Path) -> None:
    if "optimizer" in state:
        if len(state["optimizer"]["state"]) != len(optimizer.state):
            raise UsageError(f"{folder} has trained other weights, so freeze_vision_tower must stay as it was")
        ours = list(_by_name(optimizer).values())
        for index, saved in state["optimizer"]["state"].items():
            for name, tensor in ours[index].items():
                tensor.copy_(sharding.like(saved[name], tensor))
    elif (folder / _SHARDS / ".metadata").exists():
        _restore_distributed_checkpoint(optimizer, folder / _SHARDS)
    else:
        load_shards(_tensors(optimizer), folder / _SHARDS)


def _restore_distributed_checkpoint(optimizer: torch.optim.AdamW, folder: Path) -> None:
    """Several ranks wrote one in format 1. Each rank reads it alone, because together they would send pickles."""
    from torch.distributed.checkpoint.state_dict_loader import load

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*in a single process")
        load(_by_name(optimizer), checkpoint_id=folder, no_dist=True)


def _tensors(optimizer: torch.optim.AdamW) -> dict[str, torch.Tensor]:
    return {f"{name}.{part}": tensor for name, state in _by_name(optimizer).items() for part, tensor in state.items()}


def _by_name(optimizer: torch.optim.AdamW) -> dict[str, dict[str, torch.Tensor]]:
    [group] = optimizer.param_groups
    return {name: optimizer.state[value] for name, value in zip(group["param_names"], group["params"], strict=True)}
