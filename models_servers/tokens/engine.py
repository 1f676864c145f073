"""What an engine is: a prompt in; ids, log-probs and weight versions out."""

import logging
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from ng_core.modeling.grammar import Grammar
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.prompt import Prompt
from ng_core.protocol.rollout import Rollout
from ng_core.protocol.weights import Abilities, Adapter, Broadcast, Receivers, SharedTensors

logger = logging.getLogger(__name__)
_NO_BROADCASTS = "only sglang_model takes weights by broadcast"


class Token(NamedTuple):
    """The log-prob is after temperature (raw at 0) and a grammar, and before top-p and top-k, on every engine.

    The exception is one that `gives_raw_logprobs`.
    """

    id: int
    logprob: float
    version: int
    # The likeliest ids with their log-probs, if they were asked for.
    top: tuple[tuple[int, float], ...] = ()


class Chunk(NamedTuple):
    """The next tokens of a reply."""

    tokens: list[Token]
    # How many of the prompt's tokens the engine found in its cache. Only a reply's first chunk counts.
    cached_tokens: int = 0
    # With `scores_prompt`, in the first chunk: the prompt's tokens after its first, at temperature 1.
    prompt_tokens: Sequence[Token] = ()


@dataclass(frozen=True)
class GenerationRequest:
    prompt: Prompt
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
    grammar: Grammar | None = None
    scores_prompt: bool = False


@dataclass(frozen=True)
class Weights:
    """One push. Its label is unique, because a resumed trainer may push other weights under an old version."""

    version: int
    label: str
    # None if they came by broadcast, through memory or by reference, so that only the engines have a copy.
    folder: str | None
    # Each file's name, size and time when it was pushed.
    files: list[tuple[str, int, int]]
    adapter: Adapter | None = None
    # Their path at Tinker.
    reference: str | None = None

    @staticmethod
    def listing(folder: Path) -> list[tuple[str, int, int]]:
        return [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in sorted(folder.glob("*.safetensors"))]

    def require_intact(self) -> None:
        if self.folder is None or self.listing(Path(self.folder)) != self.files:
            place = self.folder or "the engine that they were sent to"
            raise weights_missing(f"the weights of version {self.version} are no longer in {place}; push them again")


def weights_missing(message: str) -> MeshError:
    return MeshError(ErrorType.WEIGHTS_MISSING, message, retry_after=1)


class TakesWeights(Protocol):
    # Why the weights that were last pushed can't be sampled from, once that is known.
    missing: MeshError | None = None

    def abilities(self) -> Abilities:
        return Abilities()

    async def load(self, weights: Weights) -> None:
        """Switch to checked weights without losing a request, or raise and keep the old ones."""

    async def restore(self, weights: Weights) -> None:
        """After a restart, sample from these weights or from none."""
        try:
            weights.require_intact()
        except MeshError as error:
            logger.warning("%s", error.message)
            self.missing = error
        else:
            await self.load(weights)

    async def receivers(self) -> Receivers:
        raise bad_request(_NO_BROADCASTS)

    async def receive(self, weights: Weights, broadcast: Broadcast) -> None:
        """As `load`, but if it breaks off, nothing is sampled until the old weights are back or new ones come."""
        raise bad_request(_NO_BROADCASTS)

    async def copy(self, weights: Weights, shared: SharedTensors) -> None:
        """As `receive`, from another process's memory. The names of a module's tensors are the engine's to check."""
        raise bad_request("this engine takes no weights from shared memory")

    async def sleep(self) -> None:
        """If it can, free the devices' memory and hold all requests. The next weights wake it."""
        return


class Engine(TakesWeights, Protocol):
    # The most tokens in a prompt and its reply together.
    window: int
    # Whether top-p is a share of the whole distribution, and not of what top-k has left.
    cuts_jointly: bool = False
    # Whether its log-probs can be relied on only at temperature 1, and say nothing of what top-p and top-k have left.
    gives_raw_logprobs: bool = False
    takes_grammars: bool = True

    def generate(self, request: GenerationRequest) -> AsyncGenerator[Chunk, None]:
        """Yield tokens up to and including an end token, or to the limit. Closing it cancels the work."""
