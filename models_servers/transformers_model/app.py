"""The embedded model: transformers in this process, on the CPU or a GPU."""

import asyncio
import logging
import secrets
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field

from models_servers.bodies import completion
from models_servers.chat_template import ChatTemplate
from models_servers.server import ModelConfig, ModelServer
from models_servers.usage import Prices
from ng_core.config.schema import Count, Operational, Positive
from ng_core.errors import MeshError, bad_request
from ng_core.jsontext import Json
from ng_core.rollout import Rollout
from ng_core.wire import check

logger = logging.getLogger(__name__)
# Bookkeeping for hosted APIs, which changes no token.
_WITHOUT_EFFECT = {"model", "messages", "metadata", "store", "user", "service_tier", "safety_identifier"} | {
    "prompt_cache_key",
    "prompt_cache_retention",
}


class TransformersConfig(ModelConfig):
    aliases: ClassVar[dict[str, str]] = {"model": "model_name"}

    model_name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str | None = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), Operational] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    max_new_tokens: Count = 512
    max_model_len: Count | None = None
    max_batch_size: Annotated[Count, Operational] = 32
    timeout: Annotated[Positive, Operational] = 3600
    prices: Annotated[Prices | None, Operational] = Prices(input=0, output=0)


class Sampling(BaseModel):
    """The Chat Completions parameters that this engine honours."""

    temperature: float = Field(default=1, ge=0, allow_inf_nan=False)
    top_p: float = Field(default=1, gt=0, le=1)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    seed: int | None = None
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    frequency_penalty: float = Field(default=0, ge=0, le=0)
    presence_penalty: float = Field(default=0, ge=0, le=0)


class TransformersModel(ModelServer):
    extras: ClassVar[dict[str, str]] = {"local": "torch transformers"}
    config: TransformersConfig

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        logger.info("loading %s; a first run downloads it", self.config.model_name)
        from models_servers.transformers_model.engine import Engine
        from ng_core.policies.language_model import load_language_model

        config = self.config
        model, tokenizer = load_language_model(config.model_name, config.device, config.dtype, config.revision)
        self.template = ChatTemplate(tokenizer)
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.window: int = min(filter(None, (config.max_model_len, positions, tokenizer.model_max_length)))
        self.engine = Engine(model, _end_tokens(model, tokenizer), config.max_batch_size, config.timeout)
        self.engine.start()
        yield

    def gauges(self) -> dict[str, float]:
        return super().gauges() | {"largest_batch": self.engine.largest_batch}

    async def chat(self, request: Json, rollout: Rollout) -> Json:
        if unknown := request.keys() - _WITHOUT_EFFECT - Sampling.model_fields.keys():
            raise bad_request(f"transformers_model can't honour '{min(unknown)}'")
        sampling = check(Sampling, request)
        tools = sampling.tools if sampling.tool_choice == "auto" else []
        prompt = await asyncio.to_thread(self.template.encode, request["messages"], tools)
        if len(prompt) >= self.window:
            message = f"the prompt has {len(prompt)} tokens, and the model's context length is {self.window}"
            raise MeshError("context_length_exceeded", message, status=400)
        asked = sampling.max_completion_tokens or sampling.max_tokens or self.config.max_new_tokens

        limit, seed = min(asked, self.window - len(prompt)), _seed(sampling.seed, rollout, len(prompt))
        ids = await self.engine.generate(prompt, limit, sampling.temperature, sampling.top_p, seed)

        cut = ids[-1] not in self.engine.end_tokens
        turn = self.template.decode(ids if cut else ids[:-1], with_tools=bool(tools))
        calls = turn.calls if sampling.parallel_tool_calls else turn.calls[:1]
        reply = completion(self.config.model_name, turn.text, calls, cut, len(prompt), len(ids))
        if turn.reasoning:
            reply["choices"][0]["message"]["reasoning_content"] = turn.reasoning
        return reply


def _end_tokens(model: Any, tokenizer: Any) -> set[int]:
    configured = model.generation_config.eos_token_id
    return {*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id} - {None}


def _seed(asked: int | None, rollout: Rollout, prompt_length: int) -> int:
    if asked is not None:
        return asked % 2**63
    # The prompt's length keeps the turns of one rollout from drawing the same numbers.
    return zlib.crc32(f"{rollout.seed}:{prompt_length}".encode()) if rollout.seed else secrets.randbits(63)
