"""All that the loop knows of a model."""

from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ng_core.config.implementations import load_function
from ng_core.jsontext import Json
from trainer_server import losses
from trainer_server.config import TrainerConfig


class Backend(Protocol):
    """Its methods block, and are called from one thread. It is made from a checkpoint's folder, or from none."""

    def update(self, mini_batches: list[Any], learning_rate: float) -> Json:
        """One optimizer step for each of its batcher's mini-batches whose gradient is finite. The metrics count the
        others as `updates_skipped`."""

    def export(self, folder: Path) -> None:
        """Write the weights as the sampler loads them."""

    def save(self, folder: Path) -> None:
        """Write weights, optimizer and random state."""

    def finish(self, folder: Path) -> None:
        """Write the model for use elsewhere."""

    def offload(self) -> None:
        """Free the devices' memory, until any method above is called."""


def loss_of(config: TrainerConfig) -> losses.Loss:
    clip = losses.Clip(config.clip_low, config.clip_high, config.dual_clip)
    if config.loss == "ppo":
        return partial(losses.ppo, clip=clip)
    if config.loss == "decoupled_ppo":
        return partial(losses.decoupled_ppo, clip=clip, cap=config.importance_cap, drop=config.drop_above_cap)
    return load_function(config.loss)
