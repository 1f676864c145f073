"""What an engine is: token ids in; ids, log-probs and weight versions out."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from ng_core.errors import MeshError
from ng_core.rollout import Rollout


class Token(NamedTuple):
    """The log-prob is after temperature (raw at 0) and before top-p and top-k, on every engine."""

    id: int
    logprob: float
    version: int
    # The likeliest ids with their log-probs, if they were asked for.
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int | None
    top_logprobs: int
    # The request's own seed must be honoured or refused. The rollout's is used where it can be.
    seed: int | None
    rollout_seed: int | None
    # The layer above finds these itself. An engine that is told of them can stop sooner.
    stop: list[str]
    streamed: bool
    needs_logprobs: bool
    rollout: Rollout


@dataclass(frozen=True)
class Weights:
    """One push. Its label is unique, because a resumed trainer may push other weights under an old version."""

    version: int
    label: str
    folder: str
    # Each file's name, size and time when it was pushed.
    files: list[tuple[str, int, int]]

    @staticmethod
    def listing(folder: Path) -> list[tuple[str, int, int]]:
        return [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in sorted(folder.glob("*.safetensors"))]

    def require_intact(self) -> None:
        if self.listing(Path(self.folder)) != self.files:
            message = f"the weights of version {self.version} are no longer in {self.folder}; push them again"
            raise MeshError("weights_missing", message, status=503, retryable=True, retry_after=1)


class Engine(Protocol):
    # The most tokens in a prompt and its reply together.
    window: int

    def generate(self, job: Job) -> AsyncGenerator[list[Token], None]:
        """Yield tokens up to and including an end token, or to the limit. Closing it cancels the work."""

    async def load(self, weights: Weights) -> None:
        """Switch to checked weights without losing a request, or raise and keep the old ones."""

    async def restore(self, weights: Weights) -> None:
        """After a restart, sample from these weights or from none."""
