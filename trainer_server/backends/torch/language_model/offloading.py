"""Tensors' memory, moved to the host while the sampler has the devices."""

from collections.abc import Iterable
from typing import Any

import torch

from trainer_server.distributed import sharding


class Offloaded:
    """Storages are emptied and refilled in place, so FSDP2's and the optimizer's references to them stay good."""

    def __init__(self) -> None:
        self._copies: list[tuple[Any, Any]] = []

    def take(self, tensors: Iterable[Any]) -> None:
        for storage in (sharding.local(tensor.detach()).untyped_storage() for tensor in tensors):
            # One that is mapped from a file can't be resized, and is on no device.
            if storage.nbytes() and storage.resizable():
                self._copies.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
                storage.resize_(0)
        torch.cuda.empty_cache()

    def give_back(self) -> None:
        while self._copies:
            storage, copy = self._copies.pop()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
