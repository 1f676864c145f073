"""What a run tells its Python caller while it lasts."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ng_core.jsontext import Json
from ng_core.protocol.training import TrainerStatus
from ng_core.protocol.usage import Usage
from ng_core.scrubbing import Scrubber, printable
from rollmesh.collect.files import RunFiles
from rollmesh.collect.tally import Tally

_SECONDS_BETWEEN_COUNTS = 5


@dataclass(frozen=True)
class ServerLog:
    """A server has logged a line."""

    server: str
    line: str

    def __str__(self) -> str:
        return f"[{self.server}] {self.line}"


@dataclass(frozen=True)
class RolloutProgress:
    """An evaluation has come this far. The mean is of the scored rollouts, and None before the first."""

    expected: int
    scored: int
    failed: int
    mean_reward: float | None

    def __str__(self) -> str:
        reward = "" if self.mean_reward is None else f", mean reward {self.mean_reward:.3f}"
        return f"{self.scored} of {self.expected} scored, {self.failed} failed{reward}"


@dataclass(frozen=True)
class TrainingProgress:
    """A training step or a validation has ended, with this line of `metrics.jsonl`."""

    metrics: Json

    def __str__(self) -> str:
        names = [name for name in ("reward_mean", "val_reward_mean") if self.metrics.get(name) is not None]
        rewards = [f"{name} {self.metrics[name]:.3f}" for name in names]
        return ", ".join([f"step {self.metrics['step']}", *rewards])


@dataclass(frozen=True)
class SweepProgress:
    """A sweep begins the run of this name. The events that follow are that run's."""

    name: str
    number: int
    count: int

    def __str__(self) -> str:
        return f"run {self.number} of {self.count}: {self.name}"


Event = ServerLog | RolloutProgress | TrainingProgress | SweepProgress
Listener = Callable[[Event], object]


def listener_for(progress: bool | Listener) -> Listener:
    if callable(progress):
        return progress
    return _Printer() if progress else lambda event: None


class _Printer:
    """It prints plain lines, which a notebook, a terminal and a log file all show alike."""

    def __init__(self) -> None:
        self._next_count = 0.0

    def __call__(self, event: Event) -> None:
        if isinstance(event, RolloutProgress):
            is_last = event.scored + event.failed == event.expected
            if time.monotonic() < self._next_count and not is_last:
                return
            self._next_count = time.monotonic() + _SECONDS_BETWEEN_COUNTS
        print(event, file=sys.stderr, flush=True)


class EventDisplay:
    """It stands where a command has its terminal, and makes an event of what that would show."""

    def __init__(self, scrub: Scrubber, emit: Listener) -> None:
        self.scrub = scrub
        self.emit = emit
        self._last_progress: RolloutProgress | None = None

    @property
    def log_sink(self) -> "EventDisplay":
        return self

    def clean(self, text: str) -> str:
        return printable(self.scrub(text))

    def server_line(self, name: str, line: str) -> None:
        self.emit(ServerLog(name, line))

    @contextlib.contextmanager
    def progress(self, tally: Tally) -> Iterator[Callable[[Usage], None]]:
        yield lambda usage: self._count(tally.counts())

    def summary(self, metrics: Json, files: RunFiles) -> None:
        self._count(metrics)

    def metrics_row(self, row: Json) -> None:
        self.emit(TrainingProgress(row))

    @contextlib.contextmanager
    def trainer_status(self) -> Iterator[Callable[[TrainerStatus], None]]:
        yield lambda status: None

    def sweep_progress(self, name: str, number: int, count: int) -> None:
        self.emit(SweepProgress(name, number, count))

    def trainer_ready(self, trainer_url: str, policy_url: str) -> None:
        """The first row of metrics says as much."""

    def stopped(self) -> None:
        """The caller learns of this from the exception."""

    def _count(self, counts: Json) -> None:
        progress = RolloutProgress(counts["expected"], counts["scored"], counts["failed"], counts["mean_reward"])
        if progress != self._last_progress:
            self._last_progress = progress
            self.emit(progress)
