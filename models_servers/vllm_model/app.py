"""vLLM: through token ids where there is a tokenizer, else as a plain remote endpoint for evaluation."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field, FiniteFloat, model_validator

from models_servers.hosted.model import HostedModel
from models_servers.hosted.upstream import Endpoint, Upstream
from models_servers.server import ModelServer
from models_servers.tokens.engine import Job, Token, Weights
from models_servers.tokens.served import CHANGING, Piece, ServedConfig, ServedEngine, ServedModel
from models_servers.usage import Prices
from ng_core.config.schema import Operational
from ng_core.jsontext import Json
from ng_core.protocol.errors import bad_request
from ng_core.protocol.wire import Body
from ng_core.server.base import Context

_NEED_A_TOKENIZER = (
    *("revision", "max_new_tokens", "max_model_len", "tool_format", "fim_template"),
    *("keep_completions", "weights_dir"),
)


class VllmConfig(ServedConfig):
    # NeMo Gym's switch. Reasoning is always split off here.
    uses_reasoning_parser: Annotated[bool, Operational] = True
    extra_body: Json = Field(default_factory=dict)
    prices: Annotated[Prices | None, Operational] = None

    def gives_token_ids(self) -> bool:
        return bool(self.tokenizer or self.launch or self.return_token_id_information)

    def extras(self) -> dict[str, str]:
        return {"tokenizer": "transformers jinja2"} if self.gives_token_ids() else {}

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


class _Generated(Body):
    choices: list[_Choice] = Field(min_length=1)


class Vllm(ServedEngine):
    name = "vLLM"

    def __init__(self, upstream: Upstream, config: ServedConfig, end_tokens: frozenset[int]) -> None:
        super().__init__(upstream, config, end_tokens)
        self._processes_logprobs: dict[Endpoint, bool] = {}

    @staticmethod
    def command(config: ServedConfig, port: int) -> tuple[list[str], dict[str, str]]:
        start = ["-m", "vllm.entrypoints.cli.main", "serve", config.model_name, "--disable-uvicorn-access-log"]
        flags = ["--logprobs-mode", "processed_logprobs", *config.engine_flags(port, "--tensor-parallel-size")]
        # Its routes for new weights exist only in this mode.
        return [*start, *flags], {"VLLM_SERVER_DEV_MODE": "1"}

    async def sample(self, endpoint: Endpoint, job: Job) -> Piece:
        if job.needs_logprobs:
            await self._refuse_other_logprobs(endpoint, job)
        params = {"max_tokens": job.max_tokens, "temperature": job.temperature, "top_p": job.top_p}
        params |= {"top_k": job.top_k or 0, "logprobs": job.top_logprobs}
        # It takes four stop strings. The layer above finds them all.
        stops = {"stop": job.stop[:4], "stop_token_ids": self.end_tokens, "skip_special_tokens": False}
        seed = job.rollout_seed if job.seed is None else job.seed
        choice = await self._complete(endpoint, {"prompt": job.prompt.ids, "seed": seed, **params, **stops})
        scored = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
        tops = choice["logprobs"].get("top_logprobs") or []
        tokens = [
            Token(id, logprob, 0, _top(tops[at], job.top_logprobs) if job.top_logprobs else ())
            for at, (id, logprob) in enumerate(scored)
        ]
        # A completion does not say which weights it is from. They can't change while it counts as in flight.
        label = await self.label_of(endpoint) if self.weights else None
        return Piece(tokens, label, aborted=choice["finish_reason"] == "abort")

    async def label_of(self, endpoint: Endpoint) -> str | None:
        return (await endpoint.call("weight_info", None, Body)).get("weight_version")

    async def abort_all(self, endpoint: Endpoint) -> None:
        await endpoint.call("abort_requests", {}, None)

    async def flush_cache(self, endpoint: Endpoint) -> bool:
        return bool((await endpoint.call("reset_prefix_cache", {}, Body)).get("success"))

    async def reload(self, endpoint: Endpoint, weights: Weights) -> None:
        # Until the last line it is unknown which weights the engine has, and it must not pass for having the old.
        await self._set_label(endpoint, CHANGING)
        order = {"method": "reload_weights", "kwargs": {"weights_path": weights.folder}}
        await endpoint.call("collective_rpc", order, None)
        await self._await_idle(endpoint)
        await self._set_label(endpoint, weights.label)

    async def _complete(self, endpoint: Endpoint, request: Json) -> Json:
        # The model's generation config must not bring in settings that the trace knows nothing of.
        fixed = {"model": self.config.model_name, "min_p": 0, "repetition_penalty": 1}
        ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        return (await endpoint.call("v1/completions", request | fixed | ids, _Generated))["choices"][0]  # type: ignore[no-any-return]

    async def _refuse_other_logprobs(self, endpoint: Endpoint, job: Job) -> None:
        """vLLM's log-probs are from before temperature, or from after top-p too, by a flag that it does not report."""
        truncates, scales = job.temperature and (job.top_p < 1 or job.top_k), job.temperature not in (0, 1)
        if not (truncates or scales):
            return
        if endpoint not in self._processes_logprobs:
            # With one candidate left, a processed log-prob is exactly 0.
            probe = {"prompt": [0], "max_tokens": 1, "temperature": 1, "top_k": 1, "logprobs": 0}
            choice = await self._complete(endpoint, probe)
            self._processes_logprobs[endpoint] = choice["logprobs"]["token_logprobs"] == [0]
        if self._processes_logprobs[endpoint] and truncates:
            raise bad_request("vLLM can't give log-probs from before top_p or top_k; leave those off")
        if not self._processes_logprobs[endpoint] and scales:
            raise bad_request("vLLM needs --logprobs-mode processed_logprobs to give log-probs at this temperature")


def _top(by_name: dict[str, float], count: int) -> tuple[tuple[int, float], ...]:
    """vLLM adds the sampled token to the likeliest ones."""
    ranked = sorted(by_name.items(), key=lambda entry: -entry[1])[:count]
    return tuple((int(name.removeprefix("token_id:")), logprob) for name, logprob in ranked)


class _PlainVllm(HostedModel):
    config: VllmConfig

    def connect(self) -> Upstream:
        config = self.config
        options = {"chat_template_kwargs": config.chat_template_kwargs} if config.chat_template_kwargs else {}
        self.only, self.extra_body = "chat", options | config.extra_body
        urls = [url if urlsplit(url).path else f"{url}/v1" for url in config.base_url]
        return config.upstream(self, urls, config.api_key, {})


class VllmModel(ServedModel):
    engine_type = Vllm
    config: VllmConfig

    @classmethod
    def create(cls, config: VllmConfig, context: Context) -> ModelServer:  # type: ignore[override]
        return (cls if config.gives_token_ids() else _PlainVllm)(config, context)
