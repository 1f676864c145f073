"""Tensors that another process of this machine reads in place, from a GPU's memory or the host's.

Nothing is pickled or written to a disk, and the memory goes when its owner and its readers have ended.
"""

import mmap
import os
import secrets
from collections.abc import Iterator

import torch

from ng_core.modeling.devices import gpu_uuid
from ng_core.modeling.standalone.rollmesh_shared_block import offsets, open_block, views
from ng_core.protocol.weights import TORCH_TYPES, DeviceMemory, HostMemory, Layout, SharedTensors, with_torch_types

NamedTensors = Iterator[tuple[str, torch.Tensor]]
_TYPE_NAMES = {getattr(torch, torch_name): name for name, torch_name in TORCH_TYPES.items()}


def layout_of(tensors: NamedTensors) -> Layout:
    return [(name, _TYPE_NAMES[tensor.dtype], list(tensor.shape)) for name, tensor in tensors]


def size_of(layout: Layout) -> int:
    return offsets(with_torch_types(layout))[-1]


class SharedBlock:
    """The owner's side. It is filled again for each version, so that no step pays for new memory."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout = layout
        self.device = device
        size = size_of(layout)
        if device.type == "cuda":
            self._bytes = torch.empty(size, dtype=torch.uint8, device=device)
        else:
            self._name = f"rollmesh-{secrets.token_hex(16)}"
            self._file = open(os.memfd_create(self._name), "r+b")  # noqa: SIM115
            self._file.truncate(size)
            self._bytes = torch.frombuffer(mmap.mmap(self._file.fileno(), size), dtype=torch.uint8)
        self.tensors = views(self._bytes, with_torch_types(layout))

    def fill(self, tensors: NamedTensors) -> None:
        fill_part(self.tensors, tensors, 0, 1)

    def invitation(self) -> SharedTensors:
        """For one reader, because torch counts the readers of a GPU's memory by the handles that it gave out."""
        if self.device.type != "cuda":
            host = HostMemory(pid=os.getpid(), descriptor=self._file.fileno(), name=self._name)
            return SharedTensors(block=host, tensors=self._layout)
        _, handle, size, offset, counter, counter_offset, event, waits = self._bytes.untyped_storage()._share_cuda_()
        block = DeviceMemory(
            gpu=gpu_uuid(self.device),
            handle=handle.hex(),
            size=size,
            offset=offset,
            counter=counter.hex(),
            counter_offset=counter_offset,
            event=(event or b"").hex(),
            waits_for_event=waits,
        )
        return SharedTensors(block=block, tensors=self._layout)


def fill_part(block: dict[str, torch.Tensor], tensors: NamedTensors, part: int, parts: int) -> None:
    """Copy one of so many parts of each tensor. Raise ValueError if any of its values is not finite."""
    extremes: dict[str, torch.Tensor] = {}
    for name, tensor in tensors:
        target, source = (whole.reshape(-1).tensor_split(parts)[part] for whole in (block[name], tensor))
        target.copy_(source)
        if tensor.is_floating_point() and tensor.numel():
            extremes[name] = torch.stack(tensor.aminmax())
    # Reading these also waits for the copies.
    finite = torch.stack([pair.isfinite().all() for pair in extremes.values()]).tolist()
    if not all(finite):
        raise ValueError(f"{list(extremes)[finite.index(False)]} holds values that are not finite")


def open_to_write(shared: SharedTensors) -> dict[str, torch.Tensor]:
    """Open a block on the host for a process that helps its owner to fill it."""
    assert isinstance(shared.block, HostMemory)
    with open(f"/proc/{shared.block.pid}/fd/{shared.block.descriptor}", "r+b") as file:
        block = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    return views(block, with_torch_types(shared.tensors))


def open_shared(shared: SharedTensors) -> dict[str, torch.Tensor]:
    """The reader's side. It raises `Unreachable` if this process can't read the block."""
    return open_block(shared.block.model_dump(), with_torch_types(shared.tensors))
