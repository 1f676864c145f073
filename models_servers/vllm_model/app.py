"""vLLM: through token ids where there is a tokenizer, else as a plain remote endpoint for evaluation."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field, FiniteFloat, model_validator

from models_servers.hosted.model import HostedModel
from models_servers.hosted.upstream import Endpoint, Upstream, UpstreamError
from models_servers.server import ModelServer
from models_servers.tokens.engine import GenerationRequest, Token
from models_servers.tokens.engine_key import KEY_MODULE
from models_servers.tokens.engine_watch import EngineWatch
from models_servers.tokens.served import ServedEngine
from models_servers.tokens.served_config import ServedConfig, flag_values
from models_servers.tokens.served_lora import AdapterShape
from models_servers.tokens.served_model import ServedModel
from models_servers.tokens.served_routes import DTYPES, RULED_OUT, Piece, Setup
from models_servers.usage import Prices
from models_servers.vllm_model.setups import (
    EXTENSION,
    EXTENSION_FLAG,
    LORA_RANKS,
    SLEEP_FLAG,
    ServerInfo,
    setup_from_flags,
)
from models_servers.vllm_model.token_route import GeneratedTokens, as_completion
from ng_core.config.schema import Operational
from ng_core.jsontext import Json
from ng_core.protocol.body import Body
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import bad_request
from ng_core.protocol.prompt import Prompt
from ng_core.server.base import Context

logger = logging.getLogger(__name__)
# By itself vLLM takes a whole GPU and needs all of it to wake, but an idle trainer keeps its CUDA context there.
_MEMORY_BESIDE_A_TRAINER = 0.85
# The model's generation config must not bring in settings that the trace knows nothing of.
_NO_PENALTIES = {"min_p": 0, "repetition_penalty": 1}
_NEED_A_TOKENIZER = (
    *("revision", "max_new_tokens", "max_model_len", "chat_template", "tool_format", "fim_template"),
    *("keep_completions", "weights_dir", "image_processor_kwargs"),
)


class VllmConfig(ServedConfig):
    """The model runs in vLLM.

    Without `tokenizer`, `launch` or `return_token_id_information` it is a plain Chat Completions client, which can't be
    trained and refuses the fields that need a tokenizer.
    """

    uses_reasoning_parser: Annotated[bool, Operational] = Field(
        default=True, description="NeMo Gym's switch. It has no effect, because reasoning is always split off."
    )
    extra_body: Json = Field(
        default_factory=dict, description="Fields that are added to every request. Only the plain client takes them."
    )
    prices: Annotated[Prices | None, Operational] = Field(
        default=None,
        description="Dollars for a million tokens. Unset, the cost is unknown, since the endpoint may be a paid one, "
        "and `max_cost` is refused.",
    )

    def gives_token_ids(self) -> bool:
        return bool(self.tokenizer or self.launch or self.return_token_id_information)

    def extras(self) -> dict[str, str]:
        return {"tokenizer": "transformers jinja2 llguidance"} if self.gives_token_ids() else {}

    @model_validator(mode="after")
    def _fields_fit_the_mode(self) -> "VllmConfig":
        if self.gives_token_ids() and self.extra_body:
            raise ValueError("extra_body works only on a plain endpoint, without a tokenizer")
        if not self.gives_token_ids() and (given := [name for name in _NEED_A_TOKENIZER if getattr(self, name)]):
            raise ValueError(f"{given[0]} needs `tokenizer`, the model's Hub name or folder")
        return self


class _Logprobs(Body):
    token_logprobs: list[FiniteFloat]


class _Choice(Body):
    token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: Literal["stop", "length", "abort"]

    @model_validator(mode="after")
    def _a_logprob_for_each_id(self) -> "_Choice":
        if len(self.token_ids) != len(self.logprobs.token_logprobs):
            raise ValueError("vLLM's log-probs do not match its ids")
        return self


class _PromptDetails(Body):
    cached_tokens: int | None = None


class _Usage(Body):
    # Only with --enable-prompt-tokens-details.
    prompt_tokens_details: _PromptDetails | None = None


class _Generated(Body):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class _Sleeping(Body):
    is_sleeping: bool


class Vllm(ServedEngine):
    name = "vLLM"
    sleep_flag = SLEEP_FLAG
    grammar_flag = ("--structured-outputs-config.backend", "guidance")

    def __init__(
        self, upstream: Upstream, config: ServedConfig, end_tokens: frozenset[int], adapter: AdapterShape | None
    ) -> None:
        super().__init__(upstream, config, end_tokens, adapter)
        self._processes_logprobs: dict[Endpoint, bool] = {}
        self._warned: set[Endpoint] = set()
        # Those whose weights have woken, but not yet their cache.
        self._half_awake: set[Endpoint] = set()

    @classmethod
    def command(
        cls, config: ServedConfig, port: int, *, on_gpu: bool = True, adapter: AdapterShape | None = None
    ) -> tuple[list[str], dict[str, str]]:
        start = ["-m", "vllm.entrypoints.cli.main", "serve", config.model_name, "--disable-uvicorn-access-log"]
        flags = ["--logprobs-mode", "processed_logprobs", "--enable-prompt-tokens-details", EXTENSION_FLAG, EXTENSION]
        flags += cls.grammar_flag
        # Its routes for new weights exist only in this mode.
        environment = {"VLLM_SERVER_DEV_MODE": "1"}
        on_gpu = on_gpu and not config.is_kept_off_gpus
        if on_gpu and config.takes_turns:
            flags += [cls.sleep_flag, "--gpu-memory-utilization", str(_MEMORY_BESIDE_A_TRAINER)]
        # Its LoRA kernels for a GPU take 16 bits only, and merging loses nothing in 32.
        in_float32 = any(DTYPES.get(name) == "float32" for name in flag_values(config.engine_args, "--dtype") or ())
        if adapter and not (on_gpu and in_float32):
            flags += ["--enable-lora", "--max-lora-rank", str(min(rank for rank in LORA_RANKS if rank >= adapter.rank))]
            environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        return [*start, *flags, *config.engine_flags(port, "--tensor-parallel-size")], environment

    @classmethod
    def locked(cls, arguments: list[str]) -> list[str]:
        return [*arguments, "--middleware", f"{KEY_MODULE}.RequireKey"]

    @classmethod
    def can_apply(cls, adapter: AdapterShape) -> bool:
        return adapter.rank <= max(LORA_RANKS)

    async def inspect(self, endpoint: Endpoint) -> Setup:
        # It fails to describe itself without its development mode, or if it finds neither pip nor uv.
        if launch := self.launches.get(endpoint):
            return setup_from_flags(launch.arguments, on_gpu=bool(launch.visible_gpus))
        try:
            reply = await endpoint.call("server_info?config_format=json", None, ServerInfo)
        except UpstreamError as error:
            logger.info("vLLM does not say how it was started: %s", error)
            return Setup(on_gpu=True, frees_memory=None)
        return ServerInfo.model_validate(reply).setup()

    async def sample(self, endpoint: Endpoint, request: GenerationRequest, adapter: str | None) -> Piece:
        if request.needs_logprobs:
            await self._refuse_other_logprobs(endpoint, request)
        params = {"max_tokens": request.max_tokens, "temperature": request.temperature, "top_p": request.top_p}
        params |= {"top_k": request.top_k or 0, "logprobs": request.top_logprobs}
        # It takes four stop strings. The layer above finds them all.
        stops = {"stop": request.stop[:4], "stop_token_ids": self.end_tokens, "skip_special_tokens": False}
        seed = request.rollout_seed if request.seed is None else request.seed
        body = {"seed": seed, **params, **stops}
        if request.grammar:
            body["structured_outputs"] = {"grammar": request.grammar.lark}
        if request.scores_prompt:
            body["prompt_logprobs"] = request.top_logprobs
        if request.prompt.pictures:
            reply = await self._complete_with_pictures(endpoint, request.prompt, body, adapter)
        else:
            reply = await self._complete(endpoint, body | {"prompt": request.prompt.ids}, adapter)
        choice = reply["choices"][0]
        scored = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
        tops = choice["logprobs"].get("top_logprobs") or []
        tokens = [
            Token(id, logprob, 0, _top(tops[at], request.top_logprobs) if request.top_logprobs else ())
            for at, (id, logprob) in enumerate(scored)
        ]
        # A completion does not say which weights it is from. They can't change while it counts as in flight.
        label = await self.label_of(endpoint) if self.weights else None
        details = (reply.get("usage") or {}).get("prompt_tokens_details") or {}
        prompt = _prompt_tokens(request, choice["prompt_logprobs"]) if request.scores_prompt and tokens else []
        return Piece(tokens, label, choice["finish_reason"] == "abort", details.get("cached_tokens") or 0, prompt)

    async def label_of(self, endpoint: Endpoint) -> str | None:
        return (await endpoint.call("weight_info", None, Body)).get("weight_version")

    async def ask_scheduler(self, endpoint: Endpoint) -> None:
        try:
            await endpoint.call("is_sleeping", None, None)
        except UpstreamError as error:
            if error.type != ErrorType.UPSTREAM_NOT_FOUND:
                raise
            # It lacks its development mode, so it never sleeps, which this route would report as ill health.
            await endpoint.call("health_generate", None, None)

    async def abort_all(self, endpoint: Endpoint) -> None:
        await endpoint.call("abort_requests", {}, None)

    async def flush_cache(self, endpoint: Endpoint) -> bool:
        return bool((await endpoint.call("reset_prefix_cache", {}, Body)).get("success"))

    async def release(self, endpoint: Endpoint, *, for_adapter: bool) -> None:
        if self.survey.setups[endpoint].frees_memory is None and endpoint not in self._warned:
            self._warned.add(endpoint)
            logger.warning("%s does not say if it has %s, without which it frees no memory", endpoint.url, SLEEP_FLAG)
        # Level 1 moves the weights to the host, and level 2 drops them.
        await endpoint.call(f"sleep?level={1 if for_adapter else 2}", {}, None)

    async def begin_change(self, endpoint: Endpoint, *, is_released: bool) -> None:
        # Unlike its label, this also tells of a change that broke off. The cache wakes last, as loading needs room.
        if (await endpoint.call("is_sleeping", None, _Sleeping))["is_sleeping"]:
            self._half_awake.add(endpoint)
            await endpoint.call("wake_up?tags=weights", {}, None)
        await endpoint.call("pause", {}, None)

    async def end_change(self, endpoint: Endpoint) -> None:
        if endpoint in self._half_awake:
            await endpoint.call("wake_up", {}, None)
            self._half_awake.discard(endpoint)
        await endpoint.call("resume", {}, None)

    async def load_folder(self, endpoint: Endpoint, folder: str) -> None:
        await endpoint.call("collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}}, None)

    async def load_ordered(self, endpoint: Endpoint) -> None:
        await endpoint.call("collective_rpc", {"method": "load_shared_block"}, None)

    async def load_adapter(self, endpoint: Endpoint, name: str, folder: str) -> None:
        await endpoint.call("v1/load_lora_adapter", {"lora_name": name, "lora_path": folder}, None)

    async def unload_adapter(self, endpoint: Endpoint, name: str) -> None:
        await endpoint.call("v1/unload_lora_adapter", {"lora_name": name}, None)

    async def _complete(self, endpoint: Endpoint, request: Json, adapter: str | None = None) -> Json:
        fixed = {"model": adapter or self.config.model_name, **_NO_PENALTIES}
        ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        return await endpoint.call("v1/completions", request | fixed | ids, _Generated)

    async def _complete_with_pictures(
        self, endpoint: Endpoint, prompt: Prompt, params: Json, adapter: str | None
    ) -> Json:
        """Its Completions API takes no pictures. The reply is given that API's shape."""
        folded = await asyncio.to_thread(self.pictures.fold, prompt)
        body = {
            "model": adapter or self.config.model_name,
            "token_ids": folded.ids,
            "content_parts": [{"type": "image_url", "url": url} for url in folded.urls],
            "sampling_params": params | _NO_PENALTIES,
            "return_token_ids": True,
        }
        reply = await endpoint.call("inference/v1/generate", body, GeneratedTokens)
        if reply.get("prompt_token_ids") != prompt.ids:
            raise self.pictures.other_tokens()
        return as_completion(reply)

    async def _refuse_other_logprobs(self, endpoint: Endpoint, request: GenerationRequest) -> None:
        """vLLM's log-probs are from before temperature, or from after top-p too, by a flag that it does not report."""
        truncates = request.temperature and (request.top_p < 1 or request.top_k)
        scales = request.temperature not in (0, 1)
        if not (truncates or scales):
            return
        if endpoint not in self._processes_logprobs:
            # With one candidate left, a processed log-prob is exactly 0.
            probe = {"prompt": [0], "max_tokens": 1, "temperature": 1, "top_k": 1, "logprobs": 0}
            choice = (await self._complete(endpoint, probe))["choices"][0]
            self._processes_logprobs[endpoint] = choice["logprobs"]["token_logprobs"] == [0]
        if self._processes_logprobs[endpoint] and truncates:
            raise bad_request("vLLM can't give log-probs from before top_p or top_k; leave those off")
        if not self._processes_logprobs[endpoint] and scales:
            raise bad_request("vLLM needs --logprobs-mode processed_logprobs to give log-probs at this temperature")


def _top(by_name: dict[str, float], count: int) -> tuple[tuple[int, float], ...]:
    """vLLM adds the sampled token to the likeliest ones."""
    ranked = sorted(by_name.items(), key=lambda entry: -entry[1])[:count]
    return tuple((int(name.removeprefix("token_id:")), logprob) for name, logprob in ranked if logprob > RULED_OUT)


def _prompt_tokens(request: GenerationRequest, scored: list[Json]) -> list[Token]:
    tokens = []
    for id, entries in zip(request.prompt.ids[1:], scored[1:], strict=True):
        by_id = {name: entry["logprob"] for name, entry in entries.items()}
        tokens.append(Token(id, by_id[str(id)], 0, _top(by_id, request.top_logprobs)))
    return tokens


class _PlainVllm(HostedModel):
    config: VllmConfig

    def connect(self) -> Upstream:
        config = self.config
        options = {"chat_template_kwargs": config.chat_template_kwargs} if config.chat_template_kwargs else {}
        self.only = "chat"
        self.extra_body = options | config.extra_body
        urls = [url if urlsplit(url).path else f"{url}/v1" for url in config.base_url]
        return config.upstream(self, urls, config.api_key, {})

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async def list_models(endpoint: Endpoint) -> None:
            await endpoint.call("models", None, None)

        async with super().lifespan():
            # It may be any provider's gateway, so only its front end is asked.
            watch = EngineWatch(Vllm.name, self.upstream.endpoints, list_models, None, self.config.timeout)
            async with watch.running({}):
                yield


class VllmModel(ServedModel):
    engine_type = Vllm
    config: VllmConfig

    @classmethod
    def create(cls, config: VllmConfig, context: Context) -> ModelServer:  # type: ignore[override]
        return (cls if config.gives_token_ids() else _PlainVllm)(config, context)
