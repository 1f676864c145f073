"""The one retry policy."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime
from typing import TypeVar

from ng_core.protocol.errors import MeshError

Result = TypeVar("Result")
MAX_BACKOFF = 20.0
MAX_RETRY_AFTER = 600.0


def backoff(failures: int, retry_after: float | None = None, first: float = 0.25) -> float:
    """Seconds to wait after this many failures: doubling, jittered, and never less than the server asked for."""
    pause = min(first * 2.0 ** min(failures - 1, 30), MAX_BACKOFF) * random.uniform(0.5, 1)
    return pause + (retry_after or 0)


async def retrying(call: Callable[[], Awaitable[Result]], attempts: int) -> Result:
    """This is for a call that can be repeated safely. A server that dies during it is waited for."""
    for attempt in range(1, attempts):
        try:
            return await call()
        except MeshError as error:
            if not error.retryable:
                raise
        await asyncio.sleep(backoff(attempt))
    return await call()


class Refusals:
    """Of one request that never ran. Sending it again costs time, not attempts."""

    def __init__(self) -> None:
        self._count = 0
        self._since = dict[str, float]()

    async def outwait(self, refusal: MeshError, patience: float) -> None:
        """Pause, or raise `refusal` once `patience` seconds have gone by since the first of its type."""
        if time.monotonic() - self._since.setdefault(refusal.type, time.monotonic()) > patience:
            raise refusal
        self._count += 1
        await asyncio.sleep(backoff(min(self._count, 6), refusal.retry_after, first=0.05))


def parse_retry_after(header: str | None) -> float | None:
    """`Retry-After` is a number of seconds or an HTTP date."""
    if not header:
        return None
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except ValueError:
            return None
    return min(seconds, MAX_RETRY_AFTER) if seconds > 0 else None
