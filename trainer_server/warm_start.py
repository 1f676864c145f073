"""Imitation before reinforcement learning. It is no step of the run, so it has a log of its own."""

import logging
import math
import time

from ng_core.protocol.errors import RunError
from trainer_server.run import Run

logger = logging.getLogger(__name__)
# Optimizer steps in one update, which has one learning rate and one row in the log.
_STEPS_AT_ONCE = 20
_RISING_SHARE = 0.05
_LOG_SECONDS = 30


async def warm_start(run: Run) -> None:
    if not (demonstrations := run.demonstrations):
        return
    options = demonstrations.options
    logger.info("warm start: %d steps on %d demonstrated observations", options.steps, len(demonstrations))
    started = time.monotonic()
    logged = started
    async with run.changing():
        for first in range(0, options.steps, _STEPS_AT_ONCE):
            last = min(first + _STEPS_AT_ONCE, options.steps)
            progress = (first + last) / 2 / options.steps
            rate = options.learning_rate * min(progress / _RISING_SHARE, (1 + math.cos(math.pi * progress)) / 2)
            mini_batches = await run.in_worker(demonstrations.mini_batches, last - first)
            update = await run.in_worker(run.learner.update, mini_batches, rate, 0)
            if "loss" not in update:
                raise RunError(f"warm start: the loss or its gradient was not finite in steps {first + 1} to {last}")
            now = time.monotonic()
            run.folder.add_warm_start_row({"step": last, **update, "learning_rate": rate, "seconds": now - started})
            if now - logged > _LOG_SECONDS or last == options.steps:
                logger.info("warm start: step %d of %d has the loss %.4f", last, options.steps, update["loss"])
                logged = now
        await run.publish_weights()
    await run.end_warm_start()
