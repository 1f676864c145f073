"""Passing the devices between a trainer and a sampler that take turns on them."""

import contextlib
import logging
from collections.abc import AsyncIterator

from ng_core.protocol.errors import MeshError, RunError
from trainer_server.collocation import Collocation
from trainer_server.weight_sync.source import WeightSource
from trainer_server.weight_sync.sync import WeightSync

logger = logging.getLogger(__name__)


class DeviceTurns:
    def __init__(self, collocation: Collocation, sync: WeightSync) -> None:
        self._takes_turns = collocation.takes_turns
        self._sync = sync

    async def sleep_sampler(self) -> None:
        """The next push wakes it."""
        if self._takes_turns:
            await self._sync.release()

    async def wake_sampler(self, weights: WeightSource) -> None:
        """Wake it without new weights, by pushing those that it had."""
        with contextlib.suppress(RunError):  # Ranks that have failed hold no memory.
            await weights.make_room()
        try:
            await self._sync.push_again()
        except (MeshError, RunError) as error:  # The next push meets it again.
            logger.warning("the sampler did not take its devices back: %s", error)

    @contextlib.asynccontextmanager
    async def learners_turn(self, weights: WeightSource) -> AsyncIterator[None]:
        # A sampler that has broken down must not cost the checkpoint.
        with contextlib.suppress(MeshError):
            await self.sleep_sampler()
        try:
            yield
        finally:
            if self._takes_turns:
                await self.wake_sampler(weights)
