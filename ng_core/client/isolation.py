"""Run a rollout in less company, to tell one that crashes a server from those that were only under way."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import AsyncIterator


class Isolation:
    """Attempts start in the order in which they came."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._one_ended = asyncio.Event()
        # The running attempts, counted by their limits.
        self._running = Counter[float]()

    @contextlib.asynccontextmanager
    async def among_at_most(self, limit: float = math.inf) -> AsyncIterator[None]:
        """While this lasts, no more than `limit` attempts run, itself included."""
        async with self._queue:
            while self._running.total() >= min([limit, *self._running]):
                self._one_ended.clear()
                await self._one_ended.wait()
            self._running[limit] += 1
        try:
            yield
        finally:
            self._running[limit] -= 1
            if not self._running[limit]:
                del self._running[limit]
            self._one_ended.set()
