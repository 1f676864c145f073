"""All that the loop knows of a model."""

from pathlib import Path
from typing import Protocol

from ng_core.jsontext import Json
from trainer_server.batching import Sample


class Backend(Protocol):
    """Its methods block, and are called from one thread. It is made from a checkpoint's folder, or from none."""

    def update(self, mini_batches: list[list[Sample]], learning_rate: float) -> Json:
        """One optimizer step for each mini-batch whose gradient is finite. The metrics count the others as
        `updates_skipped`."""

    def export(self, folder: Path) -> None:
        """Write the weights as the sampler loads them."""

    def save(self, folder: Path) -> None:
        """Write weights, optimizer and random state."""

    def finish(self, folder: Path) -> None:
        """Write the model for use elsewhere."""

    def offload(self) -> None:
        """Free the devices' memory, until any method above is called."""
