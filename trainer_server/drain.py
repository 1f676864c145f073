"""Bringing a run to a checkpoint at which no rollout is running, so that its servers can restart at no loss."""

import asyncio
import math

from trainer_server.config import TrainerConfig


class Drain:
    def __init__(self, config: TrainerConfig) -> None:
        self._config = config
        # That of the checkpoint, while a drain is asked for.
        self.step: int | None = None
        self._cancelled = asyncio.Event()

    def earliest_step(self, steps_done: int) -> int | None:
        """None if the run ends first. Groups may be running for the step under way, and `max_staleness` more."""
        if self.step is not None:
            return self.step
        config = self._config
        step = math.ceil((steps_done + 1 + config.max_staleness) / config.save_every) * config.save_every
        return step if step < config.max_steps else None

    def begin(self, steps_done: int) -> None:
        self.step = self.earliest_step(steps_done)
        self._cancelled.clear()

    def cancel(self) -> None:
        self.step = None
        self._cancelled.set()

    def steps_left(self, steps_done: int) -> int:
        """Groups may be admitted for only this many."""
        return (self.step or self._config.max_steps) - steps_done

    async def until_cancelled(self) -> None:
        await self._cancelled.wait()
