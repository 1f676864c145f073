"""AdamW, and its state in a checkpoint, which any number of ranks can read whatever number wrote it."""

import warnings
from pathlib import Path

import torch

from ng_core.jsontext import Json
from trainer_server.backends.common.optimizer_shards import (
    SHARDS,
    SavedMoments,
    first_state,
    is_distributed_checkpoint,
    save_shards,
    write_state,
)
from trainer_server.backends.config import OptimizerConfig
from trainer_server.distributed import sharding


def adamw(parameters: dict[str, torch.nn.Parameter], config: OptimizerConfig) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters.items(), betas=config.adam_betas, weight_decay=config.weight_decay, fused=True)


def make_state(optimizer: torch.optim.AdamW) -> None:
    """Give each parameter its gradient and moments, unless it has them."""
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if parameter not in optimizer.state:
            # So that a step over skipped groups moves the weights as a pass over them would.
            parameter.grad = torch.zeros_like(parameter)
            optimizer.state[parameter] = first_state(parameter)


def save_state(optimizer: torch.optim.AdamW, rest: Json, folder: Path) -> None:
    if sharding.count() == 1:
        write_state(rest | {"optimizer": optimizer.state_dict()}, folder)
    else:
        save_shards({name: sharding.local(tensor) for name, tensor in _tensors(optimizer).items()}, folder)
        write_state(rest, folder)


def restore(optimizer: torch.optim.AdamW, state: Json, folder: Path) -> None:
    if is_distributed_checkpoint(folder):
        _restore_distributed_checkpoint(optimizer, folder / SHARDS)
        return
    saved = SavedMoments(state, folder, list(_by_name(optimizer)))
    for name, tensor in _tensors(optimizer).items():
        own = sharding.local(tensor)
        if tensor.dim() == 0:
            own.copy_(saved.scalar(name))
        elif len(own):
            start = sharding.first_row(tensor)
            own.copy_(saved.rows(name, start, start + len(own), len(tensor)))


def _restore_distributed_checkpoint(optimizer: torch.optim.AdamW, folder: Path) -> None:
    """Several ranks wrote one in format 1. Each rank reads it alone, because together they would send pickles."""
    from torch.distributed.checkpoint.state_dict_loader import load

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*in a single process")
        load(_by_name(optimizer), checkpoint_id=folder, no_dist=True)


def _tensors(optimizer: torch.optim.AdamW) -> dict[str, torch.Tensor]:
    return {f"{name}.{part}": tensor for name, state in _by_name(optimizer).items() for part, tensor in state.items()}


def _by_name(optimizer: torch.optim.AdamW) -> dict[str, dict[str, torch.Tensor]]:
    groups = (zip(group["param_names"], group["params"], strict=True) for group in optimizer.param_groups)
    return {name: optimizer.state[value] for group in groups for name, value in group}
