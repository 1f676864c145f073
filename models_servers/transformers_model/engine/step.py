"""What the scheduler and the runner of a model say to each other."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from ng_core.protocol.prompt import PlacedPicture, Prompt, prefix_keys

# In the place of an id that the device has drawn and the host has not read yet.
PENDING = -1


@dataclass(eq=False)
class Sequence:
    """A prompt and its reply so far."""

    ids: list[int]
    # Whether one more token is on its way from the device.
    is_pending: bool = False
    # While it runs: its number among those that do, and how many of its tokens have been through the model.
    row: int = 0
    computed: int = 0
    # How many it found in the cache when it first ran.
    cached_tokens: int | None = None
    pictures: list[PlacedPicture] = field(default_factory=list)

    @property
    def keys(self) -> list[int]:
        """What its tokens are known by in the cache."""
        return prefix_keys(self.ids, self.pictures)

    def __len__(self) -> int:
        return len(self.ids) + self.is_pending


class Run(NamedTuple):
    """Tokens of a step that follow each other in one sequence."""

    row: int
    # Of the first: its place in the step, and its position in the sequence.
    start: int
    position: int
    length: int


@dataclass
class Step:
    """One forward pass. The tokens of all its sequences stand in one row."""

    # How many more tokens of prompts it may read.
    budget: int
    ids: list[int] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    # The sequences that draw their next token, each with the place of the token that it follows.
    draws: dict[Sequence, int] = field(default_factory=dict)
    # The runs of the sequences that have any.
    with_pictures: list[tuple[Sequence, Run]] = field(default_factory=list)

    @property
    def reads_picture(self) -> bool:
        return any(
            picture.start < run.position + run.length and run.position < picture.end
            for sequence, run in self.with_pictures
            for picture in sequence.pictures
        )

    def add(self, sequence: Sequence, count: int) -> None:
        """The next tokens of a sequence."""
        position = sequence.computed
        self.runs.append(Run(sequence.row, len(self.ids), position, count))
        if sequence.pictures:
            self.with_pictures.append((sequence, self.runs[-1]))
        self.ids += sequence.ids[position : position + count] or [PENDING]
        sequence.computed += count
        if sequence.computed == len(sequence):
            self.draws[sequence] = len(self.ids) - 1


class Runner(Protocol):
    """A model with its cache."""

    def schedule(self, sequence: Sequence, step: Step, spare: int, is_alone: bool) -> bool:
        """Add the sequence's next tokens to the step, if the cache has room for all that it has and `spare` more."""

    def run(self, step: Step, last_ids: torch.Tensor) -> torch.Tensor:
        """[draw, vocabulary], without waiting for the device. `last_ids` has what each row drew last."""

    def all_logits(self, prompt: Prompt) -> Iterable[torch.Tensor]:
        """[token, vocabulary], in parts. It neither reads the cache nor adds to it."""

    def release(self, sequence: Sequence) -> None:
        """It has ended, or is set aside."""

    def clear(self, *, free: bool) -> None:
        """Forget every token. With `free`, give their memory back too."""

    def idle(self) -> None:
        """Nothing is running or waiting."""
        return

    def gauges(self) -> dict[str, float]:
        return {}
