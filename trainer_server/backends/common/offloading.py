"""Tensors' memory, moved to the host while the sampler has the devices."""

from collections.abc import Iterable, Iterator

import torch

from trainer_server.distributed import sharding

# Of a GPU's memory. A model that takes less, with its optimizer, stays there during the sampler's turn.
_SMALL_SHARE = 1 / 3


class Offloaded:
    """Storages are emptied and refilled in place, so FSDP2's and the optimizer's references to them stay good."""

    def __init__(self) -> None:
        # Each storage with its size, and its copy if its values matter.
        self._taken: list[tuple[torch.UntypedStorage, int, torch.Tensor | None]] = []

    def take(self, kept: Iterable[torch.Tensor], dropped: Iterable[torch.Tensor]) -> None:
        """`dropped` come back as zeros."""
        for storage in _storages(dropped):
            self._taken.append((storage, storage.nbytes(), None))
            storage.resize_(0)
        for storage in _storages(kept):
            # Pinned memory is several times faster, and torch's allocator keeps it for the next turn.
            copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.is_cuda)
            copy.untyped_storage().copy_(storage)
            self._taken.append((storage, storage.nbytes(), copy))
            storage.resize_(0)

    def restore(self) -> None:
        while self._taken:
            storage, size, copy = self._taken[-1]
            storage.resize_(size)
            if copy is None:
                storage.fill_(0)  # type: ignore[attr-defined]
            else:
                storage.copy_(copy.untyped_storage())
            self._taken.pop()


def takes_little_memory(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    total: int = torch.cuda.get_device_properties(device).total_memory
    return bool(torch.cuda.memory_allocated(device) < _SMALL_SHARE * total)


def _storages(tensors: Iterable[torch.Tensor]) -> Iterator[torch.UntypedStorage]:
    for tensor in tensors:
        storage = sharding.local(tensor.detach()).untyped_storage()
        # One that is mapped from a file can't be resized, and is on no device.
        if storage.nbytes() and storage.resizable():
            yield storage
