"""FSDP2 and what ranks do together. In a process that has joined no others, each of these is the plain case."""

import json
import math
import os
from collections.abc import Iterable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ng_core.modeling.devices import choose_device
from ng_core.protocol.errors import UsageError
from trainer_server.distributed.invitation import LAG_SECONDS, STORE_VARIABLE, Invitation

Item = TypeVar("Item")
_PATIENCE = timedelta(seconds=LAG_SECONDS)


def join(device: str, invitation: Invitation) -> None:
    on_gpu = choose_device(device, "auto")[0] == "cuda"
    if on_gpu:
        if torch.cuda.device_count() < invitation.ranks:
            raise UsageError(f"ranks is {invitation.ranks}, but torch sees {torch.cuda.device_count()} GPU(s)")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        size = invitation.ranks * invitation.nodes
        store = _open_store(invitation, size)
        dist.init_process_group(backend, timeout=_PATIENCE, world_size=size, rank=int(os.environ["RANK"]), store=store)


def _open_store(invitation: Invitation, size: int) -> dist.Store:
    if isinstance(invitation.store, str):
        store = dist.FileStore(invitation.store, size)
        store.set_timeout(_PATIENCE)
        return store
    descriptor = os.environ.pop(STORE_VARIABLE, None)
    return dist.TCPStore(
        invitation.host,
        invitation.store,
        is_master=descriptor is not None,
        master_listen_fd=int(descriptor) if descriptor else None,
        wait_for_workers=False,
        timeout=_PATIENCE,
    )


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def shard(root: torch.nn.Module, layers: Iterable[torch.nn.Module], device: str, dtype: torch.dtype) -> None:
    """Keep only this rank's part of a module, on the device.

    Each layer is gathered for its own pass. The rest stays whole from the root's forward pass until its backward
    pass, so ranks may use the head as often as they like in between without waiting for each other.
    """
    if count() == 1:
        return
    mesh = init_device_mesh(device, (count(),))
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in layers:
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    fully_shard(root, mesh=mesh, mp_policy=precision, reshard_after_forward=False)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every rank must ask for the same tensors in the same order."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def first_row(tensor: torch.Tensor) -> int:
    """Where this rank's part begins in the whole tensor. FSDP2 deals out rows as `torch.chunk` does."""
    return rank() * math.ceil(len(tensor) / count()) if isinstance(tensor, DTensor) else 0


def like(tensor: torch.Tensor, pattern: torch.Tensor) -> torch.Tensor:
    """Shard a whole tensor as `pattern` is sharded."""
    if not isinstance(pattern, DTensor):
        return tensor
    return distribute_tensor(tensor, pattern.device_mesh, pattern.placements)


def from_all(value: Item) -> list[Item]:
    """Every rank's value, which must be JSON. torch's own `all_gather_object` would unpickle what arrives."""
    if count() == 1:
        return [value]
    # The standard library's JSON keeps numbers that are not finite.
    text = json.dumps(value).encode()
    longest = torch.tensor(len(text))
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    padded = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8)
    gathered = [torch.empty_like(padded) for _ in range(count())]
    dist.all_gather(gathered, padded)
    return [json.loads(each.numpy().tobytes()) for each in gathered]


def share(items: list[Item], replica: int, replicas: int) -> list[tuple[Item, bool]]:
    """One replica's items, each with whether it counts. Replicas pass through the layers in step, so one that has fewer
    than the others repeats the last item."""
    own = [(item, True) for item in items[replica::replicas]]
    if len(own) < math.ceil(len(items) / replicas):
        own.append((items[-1], False))
    return own
