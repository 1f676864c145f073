"""What we ask of an engine that runs as its own HTTP server, and what it answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from pydantic import Field

from models_servers.hosted.upstream import Endpoint, UpstreamError
from models_servers.tokens.engine import GenerationRequest, Token
from models_servers.tokens.served_config import ServedConfig
from models_servers.tokens.served_lora import AdapterShape, LoraSupport
from ng_core.jsontext import Json
from ng_core.protocol.body import Body
from ng_core.protocol.error_types import ErrorType

# An engine's label after a push. An adapter is loaded under that name too.
PUSHED = re.compile(r"\d+-[0-9a-f]{12}$")
# Its label as it starts.
STARTING = "default"
# Its label while it is unknown which weights it has.
CHANGING = "changing"
# Its label while it has given up its memory.
RELEASED = "released"
# An engine writes a log-prob of minus infinity, as of a token that a grammar has ruled out, as this or less.
RULED_OUT = -9999
Dtype = Literal["float32", "float16", "bfloat16"]
# By the names that the engines' flags take.
DTYPES: dict[str, Dtype] = {
    "float32": "float32",
    "float": "float32",
    "float16": "float16",
    "half": "float16",
    "bfloat16": "bfloat16",
}


@dataclass(frozen=True)
class Setup:
    """How one engine was started."""

    on_gpu: bool
    # None if it does not say.
    frees_memory: bool | None
    # Whether its weights are still there when it wakes.
    keeps_weights: bool = False
    # Which of the GPUs that it sees it computes on.
    gpu_indexes: Sequence[int] = ()
    dtype: Dtype | None = None
    lora: LoraSupport | None = None
    # Whether its workers have our reader of shared memory.
    reads_memory: bool = False


@dataclass(frozen=True)
class Piece:
    """What one request to an engine gave. Its tokens' versions are set from `label` afterwards."""

    tokens: list[Token]
    label: str | None
    aborted: bool
    cached_tokens: int = 0
    prompt_tokens: Sequence[Token] = ()


class _ModelCard(Body):
    id: str
    # An adapter has none.
    max_model_len: int | None = None


class _Models(Body):
    data: list[_ModelCard] = Field(min_length=1)


class EngineRoutes:
    """A subclass speaks one engine's routes. Those that all engines share are here."""

    name: ClassVar[str]
    # Positions of the context that the engine keeps for itself.
    reserved: ClassVar[int] = 0
    # Without it, the engine keeps its memory.
    sleep_flag: ClassVar[str]
    # The flag and the value with which it takes llguidance's grammars.
    grammar_flag: ClassVar[tuple[str, str]]

    @classmethod
    def command(
        cls, config: ServedConfig, port: int, *, on_gpu: bool = True, adapter: AdapterShape | None = None
    ) -> tuple[list[str], dict[str, str]]:
        """The interpreter's arguments and the environment that start the engine."""
        raise NotImplementedError

    @classmethod
    def locked(cls, arguments: list[str]) -> list[str]:
        """That command, changed so that the engine asks for the key in its environment."""
        raise NotImplementedError

    @classmethod
    def can_apply(cls, adapter: AdapterShape) -> bool:
        """Whether an engine that was started for this adapter would apply all of it."""
        raise NotImplementedError

    async def inspect(self, endpoint: Endpoint) -> Setup:
        raise NotImplementedError

    async def sample(self, endpoint: Endpoint, request: GenerationRequest, adapter: str | None) -> Piece:
        """`adapter` is the name of the one to sample with."""
        raise NotImplementedError

    async def label_of(self, endpoint: Endpoint) -> str | None:
        raise NotImplementedError

    async def ask_scheduler(self, endpoint: Endpoint) -> None:
        """Ask for something that only the scheduler knows, and that is safe to ask at any time."""
        raise NotImplementedError

    async def abort_all(self, endpoint: Endpoint) -> None:
        raise NotImplementedError

    async def flush_cache(self, endpoint: Endpoint) -> bool:
        """Empty the prefix cache. False if requests still use it."""
        raise NotImplementedError

    async def release(self, endpoint: Endpoint, *, for_adapter: bool) -> None:
        """Give up the GPU's memory. The weights are needed again only if an adapter comes next."""
        raise NotImplementedError

    async def begin_change(self, endpoint: Endpoint, *, is_released: bool) -> None:
        """Make an idle engine ready to load weights."""
        raise NotImplementedError

    async def end_change(self, endpoint: Endpoint) -> None:
        """Make it ready to sample again."""

    async def load_folder(self, endpoint: Endpoint, folder: str) -> None:
        raise NotImplementedError

    async def load_ordered(self, endpoint: Endpoint) -> None:
        """Have each worker follow the order that has been placed."""
        raise NotImplementedError

    async def load_adapter(self, endpoint: Endpoint, name: str, folder: str) -> None:
        raise NotImplementedError

    async def unload_adapter(self, endpoint: Endpoint, name: str) -> None:
        raise NotImplementedError

    async def cards(self, endpoint: Endpoint) -> list[Json]:
        """The model's, and then one for each adapter."""
        cards: list[Json] = (await endpoint.call("v1/models", None, _Models))["data"]
        return cards

    async def label_or_empty(self, endpoint: Endpoint) -> str:
        try:
            return await self.label_of(endpoint) or ""
        except UpstreamError as error:
            if error.type != ErrorType.UPSTREAM_NOT_FOUND:  # As from a vLLM that takes no weights.
                raise
        return ""

    async def set_label(self, endpoint: Endpoint, label: str) -> None:
        await endpoint.call("update_weight_version", {"new_version": label}, None)


def unusable(message: str) -> UpstreamError:
    return UpstreamError(ErrorType.UPSTREAM_NOT_FOUND, message)
