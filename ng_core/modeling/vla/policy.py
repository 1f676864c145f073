"""What every vision-language-action policy can do, whether it matches flows or samples tokens."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.modeling.vla.blueprint import VlaBlueprint
from ng_core.modeling.vla.inputs import InputMap, Observations
from ng_core.protocol.errors import UsageError

Tensors = dict[str, Tensor]
_HEAD_SIZE = 256
_MAX_INSTRUCTION_CHARACTERS = 1000


class Evaluation(NamedTuple):
    """What the present weights say of actions that were sampled earlier."""

    logprobs: Tensor  # [batch, chunk, action]
    entropy: Tensor  # [batch, chunk, action]
    values: Tensor  # [batch]


class VlaPolicy(nn.Module, ABC):
    """`model` is the library's own. `heads` are what reinforcement learning adds to it."""

    # These three are set by each family.
    model: Any
    # The actions that the model predicts at once.
    horizon: int
    # Texts that the model's tokenizer would take for one of its own marks.
    reserved_texts: Sequence[str] = ()

    def __init__(
        self, blueprint: VlaBlueprint, folder: Path, dtype: torch.dtype, picture_inputs: Sequence[str]
    ) -> None:
        super().__init__()
        self.blueprint = blueprint
        self.folder = folder
        self.compute_dtype = dtype
        self.inputs = InputMap(blueprint, picture_inputs)
        self.heads = nn.ModuleDict()

    @abstractmethod
    def draw(self, count: int, generator: torch.Generator) -> Tensors:
        """Return all the chance that `count` observations need, so that a seed's actions don't depend on the batch."""

    @abstractmethod
    def act(self, seen: Observations, chance: Tensors, explores: bool) -> Tensors:
        """Return the `action` in the simulator's units, its `logprob`, the `value`, and what `evaluate` needs."""

    @abstractmethod
    def evaluate(self, seen: Observations, chosen: Tensors) -> Evaluation:
        """`chosen` is what `act` gave."""

    @abstractmethod
    def imitation_loss(self, seen: Observations, actions: Tensor) -> Tensor:
        """Take demonstrated actions of [batch, horizon, action], and return a loss of [batch, horizon]."""

    @abstractmethod
    def unnormalized(self, actions: Tensor) -> Tensor:
        """From the scale of the model's outputs to that of its data, as [batch, chunk, action]."""

    @abstractmethod
    def save_settings(self, folder: Path) -> None:
        """Write all that the model's library needs beside the weights."""

    def as_published(self, tensors: NamedTensors) -> NamedTensors:
        """Rename the tensors of `model` to those of its files."""
        return tensors

    def expert(self) -> list[nn.Module]:
        """Return the modules that only actions pass through."""
        return []

    def layers(self) -> list[nn.Module]:
        """Return those that ranks may gather one at a time. Each must be called, and its output used."""
        return []

    def forward(self, method: Callable[..., Any], *arguments: object) -> Any:
        """FSDP2 gathers weights only around a call of the module itself."""
        return method(*arguments)

    @property
    def device(self) -> torch.device:
        return next(self.heads.parameters()).device

    def instruction_problem(self, instruction: str) -> str | None:
        if len(instruction) > _MAX_INSTRUCTION_CHARACTERS:
            return f"the instruction has {len(instruction)} characters, and at most {_MAX_INSTRUCTION_CHARACTERS} fit"
        if mark := next((text for text in self.reserved_texts if text in instruction), None):
            return f"the instruction holds {mark}, which the model would take for one of its own tokens"
        return None

    def demonstration_problem(self, actions: Tensor) -> str | None:
        """Take demonstrated actions of [batch, action], and say why the model could not play them."""
        return None

    def mixed_precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32)

    def require_sizes(self, state: int | None, action: int) -> None:
        """These are the sizes that the model's statistics have."""
        spaces = self.blueprint.spaces
        if action != spaces.action_size:
            raise UsageError(f"the model's actions have {action} numbers, and the simulator's {spaces.action_size}")
        if state not in (None, self.inputs.state_size):
            parts = ", ".join(f"{name} ({size})" for name, size in spaces.state_parts.items())
            problem = f"state: the model takes {state} numbers, and this gives it {self.inputs.state_size}"
            raise UsageError(f"{problem}. The simulator's parts are {parts}" if parts else problem)

    def to_simulator(self, actions: Tensor) -> Tensor:
        if self.blueprint.gripper == "as_is":
            return actions
        opening = self._opening()
        return torch.cat([actions[..., :-1], torch.where(actions[..., -1:] > 0.5, opening, -opening)], -1)

    def from_simulator(self, actions: Tensor) -> Tensor:
        if self.blueprint.gripper == "as_is":
            return actions
        return torch.cat([actions[..., :-1], (actions[..., -1:] * self._opening() > 0).float()], -1)

    def copy_files(self, destination: Path, *patterns: str) -> None:
        for file in (file for pattern in patterns for file in self.folder.glob(pattern)):
            # These two describe the files of an earlier run.
            if file.name not in ("model.safetensors.index.json", "trainer_state.json"):
                shutil.copyfile(file, destination / file.name)

    def _opening(self) -> float:
        return 1.0 if self.blueprint.gripper == "opens_at_1" else -1.0


class Head(nn.Sequential):
    """It gives zeros at first."""

    def __init__(self, inputs: int, outputs: int) -> None:
        last = nn.Linear(_HEAD_SIZE, outputs)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        hidden = [nn.Linear(inputs, _HEAD_SIZE), nn.GELU(), nn.Linear(_HEAD_SIZE, _HEAD_SIZE), nn.GELU()]
        super().__init__(nn.LayerNorm(inputs), *hidden, last)

    def forward(self, features: Tensor) -> Tensor:
        """On several ranks its weights are in the type that the model computes in, and otherwise in float32."""
        outputs: Tensor = super().forward(features.to(next(self.parameters()).dtype))  # type: ignore[no-untyped-call]
        return outputs.float()


def cast_parameters(module: nn.Module, dtype: torch.dtype) -> None:
    """`Module.to` would also round buffers, such as the frequencies of positions."""
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)
