"""FSDP2 and what ranks do together. In a process that has joined no others, each of these is the plain case."""

import os
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ng_core.modeling.devices import choose_device
from ng_core.protocol.errors import UsageError

Item = TypeVar("Item")


def join(device: str, meeting_place: str | None, patience: float) -> None:
    on_gpu, needed = choose_device(device, "auto")[0] == "cuda", int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpu:
        if torch.cuda.device_count() < needed:
            raise UsageError(f"ranks is {needed}, but torch sees {torch.cuda.device_count()} GPU(s)")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():
        backend, size, own = "cpu:gloo,cuda:nccl" if on_gpu else "gloo", os.environ["WORLD_SIZE"], os.environ["RANK"]
        dist.init_process_group(backend, meeting_place, timedelta(seconds=patience), int(size), int(own))


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def shard(root: Any, layers: list[Any], device: str, dtype: Any) -> None:
    """Keep only this rank's part of a module, on the device.

    Each layer is gathered for its own pass. The rest stays whole from the root's forward pass until its backward
    pass, so ranks may use the head as often as they like in between without waiting for each other.
    """
    if count() == 1:
        return
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh(device, (count(),))
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in reversed(layers):
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    fully_shard(root, mesh=mesh, mp_policy=precision, reshard_after_forward=False)


def whole(tensor: Any) -> Any:
    """Every rank must ask for the same tensors in the same order."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def like(tensor: Any, model: Any) -> Any:
    """A whole tensor, sharded as `model` is."""
    if not hasattr(model, "placements"):
        return tensor
    return dist.tensor.distribute_tensor(tensor, model.device_mesh, model.placements)


def from_all(value: Item) -> list[Item]:
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def share(items: list[Item]) -> list[tuple[Item, bool]]:
    """This rank's items, each with whether it counts. Ranks pass through the layers in step, so one that has fewer
    than the others repeats the last item."""
    return [(items[min(at + rank(), len(items) - 1)], at + rank() < len(items)) for at in range(0, len(items), count())]
