"""The learner's weights in one block of memory that a sampler on this machine reads."""

import os
from collections import deque

import torch

from ng_core.jsontext import Json
from ng_core.modeling.shared_tensors import NamedTensors, SharedBlock, fill_part, open_to_write
from ng_core.protocol.errors import RunError
from ng_core.protocol.weights import Layout, SharedTensors
from trainer_server.distributed import sharding


class SharedCopy:
    """The first rank owns it. Every rank must call every method.

    The ranks of its node each fill their part of a block on the host. So each GPU's link to the host carries a share,
    and no rank has all of the block in its memory.
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        """The first rank's `device` counts."""
        self._block = SharedBlock(layout, device) if sharding.rank() == 0 else None
        self._tensors = self._block.tensors if self._block else None
        on_host = self._block.invitation().model_dump() if self._block and device.type == "cpu" else None
        on_host = sharding.from_all(on_host)[0]
        self._writers = int(os.environ["LOCAL_WORLD_SIZE"]) if on_host and sharding.count() > 1 else 1
        if 0 < sharding.rank() < self._writers:
            self._tensors = open_to_write(SharedTensors.model_validate(on_host))

    def fill(self, tensors: NamedTensors) -> None:
        if self._tensors is None:
            deque(tensors, maxlen=0)
            return
        try:
            fill_part(self._tensors, tensors, sharding.rank(), self._writers)
        except ValueError as error:
            raise RunError(f"the new weights can't be sampled from: {error}") from None

    def invitation(self) -> Json:
        try:
            reply = self._block.invitation().model_dump() if self._block else {}
        except RuntimeError as error:  # Not every driver and allocator can share a GPU's memory.
            reply = {"error": str(error)}
        return sharding.from_all(reply)[0]
