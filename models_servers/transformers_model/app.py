"""The embedded model: transformers in this process, on the CPU or a GPU."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from models_servers.tokens.config import TokenConfig
from models_servers.tokens.engine import Engine
from models_servers.tokens.model import TokenModel
from ng_core.config.schema import Count, Operational, Positive
from ng_core.modeling.weights import Shapes

if TYPE_CHECKING:
    from ng_core.modeling.language_model import Description


class TransformersConfig(TokenConfig):
    aliases: ClassVar[dict[str, str]] = {"model": "model_name"}

    model_name: str = Field(
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        description="The model: its name on Hugging Face, or a folder such as a training run's `final/`.",
    )
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), Operational] = Field(
        default="auto", description="`cpu`, `mps`, `cuda` or `cuda:N`; `auto` is `cuda` if there is a GPU, else `cpu`."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto",
        description="The type of the weights and the cache. `auto` is bfloat16 on a GPU, and float32 on a CPU or for "
        "the `final/` of a LoRA run, whose merged adapter 16 bits would round away.",
    )
    max_new_tokens: Count | None = Field(
        default=512,
        description="The most tokens in a reply whose request sets no limit; with `null`, the rest of the context. Any "
        "limit is cut to what the context has left.",
    )
    max_batch_size: Annotated[Count | Literal["auto"], Operational] = Field(
        default="auto", description="Requests that run at once; the others wait. `auto` is 512 on a GPU, else 64."
    )
    max_cache_tokens: Annotated[Count | Literal["auto"], Operational] = Field(
        default="auto",
        description="The most tokens in the KV cache; `auto` is as many as fit on a GPU, else 65,536. Only a request "
        "that is longer by itself gets more, and then runs alone.",
    )
    compile: Annotated[bool | Literal["auto"], Operational] = Field(
        default="auto",
        description="Compiles the layers and the sampling, which needs a C compiler and slows the start. `auto` does "
        "so on a GPU.",
    )
    timeout: Annotated[Positive, Operational] = Field(
        default=3600,
        description="Seconds for one generation, not counting its wait in the queue or a trainer's turn. Requests are "
        "refused once a trainer's turn has lasted longer than this.",
    )

    def extras(self) -> dict[str, str]:
        return {"local": "torch transformers llguidance"}


class TransformersModel(TokenModel):
    config: TransformersConfig

    @asynccontextmanager
    async def start_engine(self, model: "Description") -> AsyncIterator[Engine]:
        from models_servers.transformers_model.engine.embedded import EmbeddedEngine, EngineOptions
        from ng_core.modeling.language_model import checkpoint_layout, load_language_model

        config = self.config
        # A LoRA run's `final/`. In 16 bits, most of what was merged into it would be rounded away.
        is_merged = all(Path(config.model_name, name).exists() for name in ("trainer_state.json", "adapter"))
        dtype = "float32" if config.dtype == "auto" and is_merged else config.dtype
        window = min(model.context_length, config.max_model_len or model.context_length)
        source = replace(self.source, context_length=window)
        network = load_language_model(source, config.device, dtype)
        self._loaded_layout = cache(checkpoint_layout(network))
        loaded_as = str(network.dtype).removeprefix("torch.")
        load_again = partial(load_language_model, source, "cpu", loaded_as)
        options = EngineOptions(
            max_rows=None if config.max_batch_size == "auto" else config.max_batch_size,
            max_cache_tokens=None if config.max_cache_tokens == "auto" else config.max_cache_tokens,
            compiles=None if config.compile == "auto" else config.compile,
            timeout=config.timeout,
        )
        self._embedded = EmbeddedEngine(network, load_again, model.end_tokens, window, options, self.picture_processor)
        yield self._embedded

    def weight_layouts(self) -> list[Callable[[], Shapes]]:
        """A trainer sends what it has loaded, whatever else the files hold and however they name it."""
        return [self._loaded_layout, *super().weight_layouts()]

    def gauges(self) -> dict[str, float]:
        return super().gauges() | self._embedded.gauges()
