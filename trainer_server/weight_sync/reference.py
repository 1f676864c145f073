"""Weights that stay at Tinker. The sampler is only told their path."""

import asyncio

from trainer_server.weight_sync.source import WeightSource
from trainer_server.weight_sync.transport import Destination, Transport


class ReferenceTransport(Transport):
    name = "by reference"
    # A sampler that restarts remembers the path, but must be told again if the service was out of reach just then.
    is_durable = False

    def __init__(self, source: WeightSource, destination: Destination) -> None:
        self._source = source
        self._destination = destination

    async def stage(self) -> None:
        self._reference = await self._source.reference()

    async def push(self, version: int) -> None:
        push = self._destination.push
        await asyncio.gather(*(push(one, version, reference=self._reference) for one in self._destination.replicas))
