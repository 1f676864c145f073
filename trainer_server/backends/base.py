"""All that the loop knows of a model."""

from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ng_core.config.implementations import load_function
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError
from trainer_server.config import TrainerConfig
from trainer_server.objectives import losses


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
    own, unit = load_function(config.loss), "transition" if config.embodied else "token"

    def checked(logprobs: losses.Tensor, *others: losses.Tensor) -> losses.Tensor:
        loss = own(logprobs, *others)
        if getattr(loss, "shape", None) != logprobs.shape or not loss.requires_grad:
            raise UsageError(f"loss: {config.loss} must return a loss for each {unit} that depends on its log-prob")
        return loss

    return checked


def clipped(config: TrainerConfig, logprobs: losses.Tensor, start: losses.Tensor, sampler: losses.Tensor) -> Any:
    """Which of the loss's ratios are outside its clip."""
    ratio = (logprobs - (start if config.loss == "decoupled_ppo" else sampler)).exp()
    return (ratio < 1 - config.clip_low) | (ratio > 1 + config.clip_high)
