"""AdamW's moments in a checkpoint, under the transformers module's names and in its shapes."""

from functools import partial
from pathlib import Path

import torch

from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError
from trainer_server.backends.common.optimizer_shards import (
    MOMENTS,
    SavedMoments,
    is_distributed_checkpoint,
    save_shards,
)
from trainer_server.backends.megatron.conversion import Index
from trainer_server.backends.megatron.optimizer import Shard, ShardedAdam
from trainer_server.distributed import sharding


def save_moments(optimizer: ShardedAdam, folder: Path) -> None:
    """Each rank writes some of the tensors, whole."""
    steps = max(sharding.from_all(max((shard.state["step"].item() for shard in optimizer.shards[:1]), default=0)))
    bytes_of_ranks = [0] * sharding.count()
    own: dict[str, torch.Tensor] = {}
    for moment in MOMENTS:
        for name, tensor in optimizer.whole(partial(_moment_of, moment), torch.float32):
            writer = bytes_of_ranks.index(min(bytes_of_ranks))
            bytes_of_ranks[writer] += tensor.nbytes
            if writer == sharding.rank():
                own |= {f"{name}.{moment}": tensor.cpu(), f"{name}.step": torch.tensor(float(steps))}
    save_shards(own, folder)


def restore_moments(optimizer: ShardedAdam, state: Json, folder: Path) -> None:
    if is_distributed_checkpoint(folder):
        raise UsageError(f"{folder} is in format 1. Take one step from it with `backend: torch`, and go on from there")
    shapes = optimizer.shapes
    saved = SavedMoments(state, folder, list(shapes))

    def read(moment: str, name: str, index: Index) -> torch.Tensor:
        start, stop, _ = index[0].indices(shapes[name][0])
        return saved.rows(f"{name}.{moment}", start, stop, shapes[name][0])[(slice(None), *index[1:])]

    for moment in MOMENTS:
        optimizer.load(partial(read, moment), partial(_moment_of, moment))
    steps = saved.scalar(f"{next(iter(shapes))}.step")
    for shard in optimizer.shards:
        shard.state["step"].copy_(steps)


def _moment_of(moment: str, shard: Shard) -> torch.Tensor:
    return shard.state[moment]
