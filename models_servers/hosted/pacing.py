"""When the next call may go to a provider. All callers of one model server wait in one queue."""

import asyncio
import time

from ng_core.client.retry import backoff

# One refusal without a delay may be chance. This many in a row are a limit.
_REFUSALS_THAT_SHOW_A_LIMIT = 4
# After a pause, calls start at this many a second, and each adds to the rate. So few are under way at the next refusal.
_FIRST_RATE = 20
_RATE_STEP = 2
_UNLIMITED_RATE = 1000


class Pacer:
    """After `max_pauses` in a row without an answer it holds nobody back, so that each caller fails in its own time."""

    def __init__(self, requests_per_minute: float | None, max_pauses: int) -> None:
        self._interval = 60 / requests_per_minute if requests_per_minute else 0
        self._max_pauses = max_pauses
        self._queue = asyncio.Lock()
        self._next_turn = 0.0
        self._paused_until = 0.0
        self._rate = _UNLIMITED_RATE
        # Both since the last answer.
        self._refusals = 0
        self._pauses = 0

    async def take_turn(self) -> None:
        """Space requests evenly, because providers enforce a limit per minute over shorter spans."""
        async with self._queue:
            while (wait := max(self._next_turn, self._paused_until) - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            gap = self._interval
            if self._rate < _UNLIMITED_RATE:
                gap = max(gap, 1 / self._rate)
                self._rate += _RATE_STEP
            self._next_turn = time.monotonic() + gap

    def note_answer(self) -> None:
        self._refusals = 0
        self._pauses = 0

    def note_rate_limit(self, delay: float | None) -> None:
        self._refusals += 1
        now = time.monotonic()
        if now < self._paused_until:  # This call was under way when the pause began.
            self._paused_until = max(self._paused_until, now + (delay or 0))
        elif self._pauses < self._max_pauses and (delay or self._refusals >= _REFUSALS_THAT_SHOW_A_LIMIT):
            self._pauses += 1
            self._paused_until = now + (delay or backoff(self._pauses, first=0.5))
            self._rate = _FIRST_RATE
