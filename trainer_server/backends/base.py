"""The two interfaces to a model: the learner, which the loop calls, and the back end, which the learner calls."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

from ng_core.jsontext import Json
from trainer_server.measures import Quantity, Total

if TYPE_CHECKING:
    import torch

    from trainer_server.objectives.objective import Objective


@dataclass(frozen=True)
class Form:
    """What a sampler wants exported."""

    # Only LoRA's matrices. Otherwise they are merged into the weights.
    adapter: bool = False
    # Of the model's files, or of the transformers module.
    names: Literal["checkpoint", "module"] = "checkpoint"


@dataclass(frozen=True)
class Pass:
    """What a mini-batch's pass gave, over all ranks."""

    loss: float
    totals: dict[str, Total]


class Backend(Protocol):
    """It holds a policy and its optimizer, and knows no loss. It is made from a checkpoint's folder, or from none."""

    device: "torch.device"
    # What it computes in.
    dtype: "torch.dtype"

    def measure(self, samples: list[Any], quantity: Quantity) -> dict[Any, list[float]]:
        """A `Measure`. Every rank gets the numbers of all samples."""

    def begin_step(self, mini_batches: list[Any], objective: "Objective", version: int) -> list[Any]:
        """Work out what must be known under the step's starting weights, and return what `forward_backward` takes."""

    def forward_backward(self, batch: Any, objective: "Objective") -> Pass:
        """Replace the gradient by that of the objective on one mini-batch."""

    def optim_step(self, learning_rate: float) -> float | None:
        """The gradient's norm before clipping, or NaN if it is unknown. If it is not finite, None: nothing changes."""

    def end_step(self) -> Json:
        """The metrics that only this back end has."""

    def export(self, form: Form) -> Iterator[tuple[str, "torch.Tensor"]]:
        """The weights as the sampler computes with them. Every rank must take all of them."""

    def describe(self, form: Form) -> Json:
        """The config that belongs beside exported weights."""

    def save(self, folder: Path) -> None:
        """Write weights, optimizer and random state."""

    def finish(self, folder: Path) -> None:
        """Write the model for use elsewhere."""

    def offload(self, only_if_large: bool) -> None:
        """Free the devices' memory, until any method above is called."""


class Learner(Protocol):
    """A back end with its objective, in this process or as ranks. Its methods block, and are called from one thread."""

    def update(self, mini_batches: list[Any], learning_rate: float, version: int) -> Json:
        """One optimizer step for each mini-batch whose gradient is finite; the others count as `updates_skipped`.

        `version` is that of the weights now. If the metrics have a `refusal`, nothing has changed.
        """

    def evaluate(self, samples: list[Any]) -> Json:
        """The objective's metrics on held-out samples, each as a sum and a count. Nothing changes."""

    def hardware(self) -> Json:
        """The devices' `peak_flops` together, and the `peak_memory_gb` of the fullest."""

    def write(self, folder: Path, form: Form) -> None:
        """Export into a folder."""

    def share(self, form: Form, on_gpu: bool) -> None:
        """Export into shared memory, in the place of the last version. That is the host's if the GPU has no room."""

    def invitation_to_read(self) -> Json:
        """The `SharedTensors` by which one other process reads what was last shared, or an `error`."""

    def save(self, folder: Path) -> None: ...

    def finish(self, folder: Path) -> None: ...

    def offload(self, only_if_large: bool) -> None: ...


@runtime_checkable
class RemoteLearner(Protocol):
    """What a learner has besides, if a service keeps its weights."""

    def reference(self) -> str:
        """Have the service keep a copy of the weights for a sampler, and return its path."""
