"""The embedded model: transformers in this process, on the CPU or a GPU."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from models_servers.tokens.engine import Engine
from models_servers.tokens.model import TokenConfig, TokenModel
from ng_core.config.schema import Count, Operational, Positive

if TYPE_CHECKING:
    from ng_core.modeling.language_model import Description


class TransformersConfig(TokenConfig):
    aliases: ClassVar[dict[str, str]] = {"model": "model_name"}

    model_name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), Operational] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    max_new_tokens: Count | None = 512
    max_batch_size: Annotated[Count, Operational] = 64
    max_cache_tokens: Annotated[Count, Operational] = 65536
    timeout: Annotated[Positive, Operational] = 3600

    def extras(self) -> dict[str, str]:
        return {"local": "torch transformers"}


class TransformersModel(TokenModel):
    config: TransformersConfig

    @asynccontextmanager
    async def start_engine(self, model: "Description") -> AsyncIterator[Engine]:
        from models_servers.transformers_model.scheduler import Scheduler
        from ng_core.modeling.language_model import load_language_model

        config = self.config
        network = load_language_model(config.model_name, config.device, config.dtype, config.revision)
        self.scheduler = Scheduler(network, model, config.max_batch_size, config.max_cache_tokens, config.timeout)
        yield self.scheduler

    def gauges(self) -> dict[str, float]:
        scheduler = self.scheduler
        return super().gauges() | {"batch_size": len(scheduler.running), "prefills": scheduler.batch.prefills}
