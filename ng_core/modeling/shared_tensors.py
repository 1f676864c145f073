"""Tensors that another process of this machine reads in place, from a GPU's memory or the host's.

Nothing is pickled or written to a disk, and the memory goes when its owner and its readers have ended.
"""

import math
import mmap
import os
import secrets
from collections.abc import Iterator

import torch

from ng_core.modeling.devices import gpu_uuid
from ng_core.protocol.weights import TORCH_TYPES, DeviceMemory, HostMemory, Layout, SharedTensors

NamedTensors = Iterator[tuple[str, torch.Tensor]]
_ALIGNMENT = 256
_TYPE_NAMES = {getattr(torch, torch_name): name for name, torch_name in TORCH_TYPES.items()}


class Unreachable(Exception):
    """The memory is on another machine, in another container or on a GPU that this process does not see."""


def layout_of(tensors: NamedTensors) -> Layout:
    return [(name, _TYPE_NAMES[tensor.dtype], list(tensor.shape)) for name, tensor in tensors]


def size_of(layout: Layout) -> int:
    return _offsets(layout)[-1]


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
        self._tensors = _views(self._bytes, layout)

    def fill(self, tensors: NamedTensors) -> None:
        """Raise ValueError if a value is not finite."""
        extremes: dict[str, torch.Tensor] = {}
        for name, tensor in tensors:
            self._tensors[name].copy_(tensor)
            if tensor.is_floating_point() and tensor.numel():
                extremes[name] = torch.stack(tensor.aminmax())
        # Reading these also waits for the copies.
        finite = torch.stack([pair.isfinite().all() for pair in extremes.values()]).tolist()
        if not all(finite):
            raise ValueError(f"{list(extremes)[finite.index(False)]} holds values that are not finite")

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


def open_shared(shared: SharedTensors) -> dict[str, torch.Tensor]:
    """The reader's side. The owner's memory stays mapped for as long as any of the tensors lives."""
    try:
        block = _open_host(shared.block) if isinstance(shared.block, HostMemory) else _open_device(shared.block)
    except (OSError, RuntimeError, ValueError) as error:
        raise Unreachable(str(error)) from None
    if len(block) < size_of(shared.tensors):
        raise Unreachable("the block is smaller than its tensors")
    return _views(block, shared.tensors)


def _open_host(block: HostMemory) -> torch.Tensor:
    path = f"/proc/{block.pid}/fd/{block.descriptor}"
    if not os.readlink(path).startswith(f"/memfd:{block.name}"):
        raise Unreachable(f"process {block.pid} of this machine does not hold the block")
    with open(path, "rb") as file:
        # A private mapping, so that the reader can't change the owner's copy.
        return torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)


def _open_device(block: DeviceMemory) -> torch.Tensor:
    # Each process numbers the GPUs that it sees in its own way.
    visible = [gpu_uuid(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    if block.gpu not in visible:
        raise Unreachable(f"this process does not see the GPU {block.gpu}")
    index = visible.index(block.gpu)
    storage = torch.UntypedStorage._new_shared_cuda(
        index,
        bytes.fromhex(block.handle),
        block.size,
        block.offset,
        bytes.fromhex(block.counter),
        block.counter_offset,
        bytes.fromhex(block.event),
        block.waits_for_event,
    )
    return torch.empty(0, dtype=torch.uint8, device=torch.device("cuda", index)).set_(storage)


def _offsets(layout: Layout) -> list[int]:
    """Where each tensor starts, and then the size of all."""
    offsets = [0]
    for _, type_name, shape in layout:
        size = math.prod(shape) * getattr(torch, TORCH_TYPES[type_name]).itemsize
        offsets.append(offsets[-1] + math.ceil(size / _ALIGNMENT) * _ALIGNMENT)
    return offsets


def _views(block: torch.Tensor, layout: Layout) -> dict[str, torch.Tensor]:
    views = {}
    for (name, type_name, shape), start in zip(layout, _offsets(layout), strict=False):
        dtype = getattr(torch, TORCH_TYPES[type_name])
        views[name] = block[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
    return views
