"""Environments on the server's event loop, for those whose step takes less time than a message to a process.

An OpenGL context is bound to its thread, so they get none of their own. The launcher ends a hang.
"""

import asyncio

from ng_core.protocol.arrays import Array, Arrays, Spaces
from resources_servers.simulation.batch import Reset
from resources_servers.simulation.vector import Stock, Vector


class InServerPool:
    def __init__(self, stock: Stock) -> None:
        self._stock = stock

    async def describe(self) -> Spaces:
        return self._stock.describe()

    def new_session(self) -> "InServerSession":
        return InServerSession(Vector(self._stock))

    async def close(self) -> None:
        self._stock.close()


class InServerSession:
    def __init__(self, vector: Vector) -> None:
        self._vector = vector

    @property
    def running(self) -> int:
        return len(self._vector.running)

    async def reset(self, request: Reset) -> Arrays:
        for _ in range(request.num_envs):
            self._vector.add(request)
            await asyncio.sleep(0)
        return self._vector.first()

    async def step(self, actions: Array) -> Arrays:
        return self._vector.step(actions)

    def give_back(self) -> None:
        self._vector.give_back()

    def discard(self) -> None:
        self._vector.discard()
