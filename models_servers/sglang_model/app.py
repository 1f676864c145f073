"""SGLang, through its token routes."""

import asyncio
import base64
import itertools
import pickle
from functools import cached_property
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, FiniteFloat, model_validator

from models_servers.hosted.upstream import Endpoint, UpstreamError
from models_servers.sglang_model.broadcast import Receiver, Updated, require_listening
from models_servers.tokens.engine import GenerationRequest, Token, Weights
from models_servers.tokens.engine_key import KEY_MODULE
from models_servers.tokens.engine_orders import READER_MODULE
from models_servers.tokens.families.known import FAMILIES
from models_servers.tokens.served import ServedEngine
from models_servers.tokens.served_config import ServedConfig, flag_values
from models_servers.tokens.served_lora import PROJECTIONS, AdapterShape, LoraSupport, unfused
from models_servers.tokens.served_model import ServedModel
from models_servers.tokens.served_routes import DTYPES, RULED_OUT, Piece, Setup
from ng_core.client.addresses import is_loopback
from ng_core.config.capabilities import Capability
from ng_core.jsontext import Json
from ng_core.modeling.grammar import GrammarError
from ng_core.protocol.body import Body
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.weights import Broadcast, Receivers

# It fuses an adapter's projections, and drops or refuses each of these if the others that are named are absent.
_PARTNERS = {"q_proj": {"v_proj"}, "k_proj": {"q_proj", "v_proj"}, "v_proj": {"q_proj"}, "up_proj": {"gate_proj"}}
_LOADER = f"{READER_MODULE}.load_into_sglang"


class SGLangConfig(ServedConfig):
    """The model runs in SGLang, which we recommend for large runs."""

    attention_backend: str | None = Field(
        default=None,
        description="SGLang's `--attention-backend`, such as `triton`; a running engine with another is refused. "
        "Unset, SGLang chooses.",
    )

    def declared_capabilities(self) -> set[Capability]:
        return super().declared_capabilities() | {Capability.TAKES_BROADCASTS}

    def extras(self) -> dict[str, str]:
        engine = {"sglang": "sglang"} if self.launch and not self.engine_python else {}
        return {"tokenizer": "transformers jinja2 llguidance"} | engine


class _Finish(Body):
    type: Literal["stop", "length", "abort"]


class _Meta(Body):
    finish_reason: _Finish
    weight_version: str | None = None
    cached_tokens: int = 0
    # A request that is aborted while it waits has none.
    output_token_logprobs: list[tuple[FiniteFloat, int, object]] = []  # noqa: RUF012


class _Generated(Body):
    output_ids: list[int] = []  # noqa: RUF012
    meta_info: _Meta

    @model_validator(mode="after")
    def _a_logprob_for_each_id(self) -> "_Generated":
        scored = [id for _, id, _ in self.meta_info.output_token_logprobs]
        if scored != self.output_ids and self.meta_info.finish_reason.type != "abort":
            raise ValueError("SGLang's log-probs do not match its ids")
        return self


class _ServerInfo(Body):
    tp_size: int
    device: str
    enable_memory_saver: bool
    enable_weights_cpu_backup: bool = False
    pp_size: int = 1
    dp_size: int = 1
    base_gpu_id: int = 0
    gpu_id_step: int = 1
    dtype: str = "auto"
    attention_backend: str | None = None
    enable_lora: bool | None = None
    max_lora_rank: int | None = None
    lora_target_modules: list[str] | None = None
    custom_weight_loader: list[str] | None = None

    def lora_support(self) -> LoraSupport | None:
        # With data parallelism it loads no adapter once it runs.
        if not (self.enable_lora and self.max_lora_rank and self.lora_target_modules and self.dp_size == 1):
            return None
        modules = PROJECTIONS if "all" in self.lora_target_modules else unfused(self.lora_target_modules)
        return LoraSupport(self.max_lora_rank, modules)


def _tokens_in(meta: Json, side: Literal["input", "output"]) -> list[Token]:
    def is_possible(logprob: float | None) -> bool:
        return logprob is not None and logprob > RULED_OUT

    scored = meta.get(f"{side}_token_logprobs") or []
    tops = meta.get(f"{side}_top_logprobs") or [[] for _ in scored]
    return [
        Token(id, logprob, 0, tuple((other, value) for value, other, _ in top or () if is_possible(value)))
        for (logprob, id, _), top in zip(scored, tops, strict=True)
    ]


class SGLang(ServedEngine):
    name = "SGLang"
    sleep_flag = "--enable-memory-saver"
    grammar_flag = ("--grammar-backend", "llguidance")
    # It refuses a prompt that comes closer than this to the context length.
    reserved = 6
    cuts_jointly = True
    config: SGLangConfig

    @classmethod
    def command(
        cls, config: ServedConfig, port: int, *, on_gpu: bool = True, adapter: AdapterShape | None = None
    ) -> tuple[list[str], dict[str, str]]:
        assert isinstance(config, SGLangConfig)
        on_gpu = on_gpu and not config.is_kept_off_gpus
        flags = ["--model-path", config.model_name, "--log-level-http", "warning"]
        # In that mode it refuses to start with a loader.
        if flag_values(config.engine_args, "--startup-weight-load-mode") != ["overlap"]:
            flags += ["--custom-weight-loader", _LOADER]
        if config.attention_backend:
            flags += ["--attention-backend", config.attention_backend]
        # Its LoRA code does not start without a GPU's driver.
        if on_gpu and adapter:
            flags += lora_flags(adapter)
        if on_gpu and config.takes_turns:
            flags += [cls.sleep_flag, "--enable-weights-cpu-backup"] if adapter else [cls.sleep_flag]
        # Otherwise /health samples a token, also while the weights are being replaced or released.
        variables = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
        # No route empties its cache of pictures' embeddings, which would outlive the weights that made them.
        variables["SGLANG_VLM_CACHE_SIZE_MB"] = "0"
        return ["-m", "sglang.launch_server", *flags, *config.engine_flags(port, "--tp-size")], variables

    @classmethod
    def locked(cls, arguments: list[str]) -> list[str]:
        return ["-m", KEY_MODULE, *arguments[1:]]

    @classmethod
    def can_apply(cls, adapter: AdapterShape) -> bool:
        return all(_PARTNERS.get(module, set()) <= block for block in adapter.blocks for module in block)

    async def inspect(self, endpoint: Endpoint) -> Setup:
        try:
            info = await self._info(endpoint)
        except UpstreamError as error:
            if error.type == ErrorType.UPSTREAM_UNAVAILABLE:
                raise
            # A router in front of engines does not describe them, and is still good for sampling.
            return Setup(on_gpu=True, frees_memory=False)
        wanted = self.config.attention_backend
        if not self.config.launch and wanted not in (None, info.attention_backend):
            message = f"{endpoint.url} was started with the attention_backend {info.attention_backend}, not {wanted}"
            raise UpstreamError(ErrorType.UPSTREAM_NOT_FOUND, message)
        workers = info.tp_size * info.pp_size * info.dp_size
        return Setup(
            on_gpu=info.device != "cpu",
            frees_memory=info.enable_memory_saver,
            keeps_weights=info.enable_weights_cpu_backup or info.device == "cpu",
            gpu_indexes=[info.base_gpu_id + worker * info.gpu_id_step for worker in range(workers)],
            dtype=DTYPES.get(info.dtype),
            lora=info.lora_support(),
            # With data parallelism it refuses the route that calls a loader.
            reads_memory=_LOADER in (info.custom_weight_loader or ()) and info.dp_size == 1,
        )

    async def sample(self, endpoint: Endpoint, request: GenerationRequest, adapter: str | None) -> Piece:
        if request.seed is not None:
            raise bad_request("SGLang can't honour 'seed'")
        params = {"max_new_tokens": request.max_tokens, "temperature": request.temperature, "top_p": request.top_p}
        # The model's generation config must not bring in settings that the trace knows nothing of.
        params |= {"top_k": request.top_k or -1, "min_p": 0, "repetition_penalty": 1}
        stops = {"stop": request.stop, "stop_token_ids": self.end_tokens, "skip_special_tokens": False}
        if request.grammar:
            stops["ebnf"] = request.grammar.lark
        logprobs = {"return_logprob": True, "top_logprobs_num": request.top_logprobs}
        if request.scores_prompt:
            logprobs["logprob_start_len"] = 0
        body: Json = {"input_ids": request.prompt.ids, "sampling_params": params | stops, "lora_path": adapter}
        body |= logprobs
        if request.prompt.pictures:
            folded = await asyncio.to_thread(self.pictures.fold, request.prompt)
            body |= {"input_ids": folded.ids, "image_data": folded.urls}
        meta = (await endpoint.call("generate", body, _Generated))["meta_info"]
        aborted = meta["finish_reason"]["type"] == "abort"
        if request.prompt.pictures and not aborted and meta.get("prompt_tokens") != len(request.prompt):
            raise self.pictures.other_tokens()
        prompt = _tokens_in(meta, "input")[1:] if request.scores_prompt else []
        return Piece(
            _tokens_in(meta, "output"), meta.get("weight_version"), aborted, meta.get("cached_tokens", 0), prompt
        )

    async def label_of(self, endpoint: Endpoint) -> str | None:
        return (await endpoint.call("model_info", None, Body)).get("weight_version")

    async def ask_scheduler(self, endpoint: Endpoint) -> None:
        # Its /health either asks only the front end, or samples a token, which kills an engine that sleeps.
        await endpoint.call("server_info", None, None)

    async def abort_all(self, endpoint: Endpoint) -> None:
        await endpoint.call("abort_request", {"abort_all": True}, None)

    async def flush_cache(self, endpoint: Endpoint) -> bool:
        await self.abort_all(endpoint)
        try:
            await endpoint.call("flush_cache", {}, None)
        except UpstreamError as error:
            if error.status != 400:
                raise
            return False
        return True

    async def release(self, endpoint: Endpoint, *, for_adapter: bool) -> None:
        # On the CPU it has nothing to free, and dies if it is asked to.
        if self.survey.setups[endpoint].on_gpu:
            await endpoint.call("release_memory_occupation", {}, None)

    async def begin_change(self, endpoint: Endpoint, *, is_released: bool) -> None:
        # It dies if it is asked for memory that it has not released, as after a restart.
        if is_released and self.survey.setups[endpoint].on_gpu:
            await endpoint.call("resume_memory_occupation", {}, None)

    async def load_folder(self, endpoint: Endpoint, folder: str) -> None:
        # It waits for running requests, such as those whose callers have hung up.
        body = {"model_path": folder, "abort_all_requests": True, "flush_cache": False}
        await endpoint.call("update_weights_from_disk", body, Updated)

    async def load_ordered(self, endpoint: Endpoint) -> None:
        no_tensors = base64.b64encode(pickle.dumps([])).decode()
        for_each_rank = [no_tensors] * (await self._info(endpoint)).tp_size
        body = {"serialized_named_tensors": for_each_rank, "load_format": _LOADER, "flush_cache": False}
        await endpoint.call("begin_weight_update", {}, Updated)
        try:
            await endpoint.call("update_weights_from_tensor", body, Updated)
        finally:
            await endpoint.call("end_weight_update", {}, Updated)

    async def load_adapter(self, endpoint: Endpoint, name: str, folder: str) -> None:
        await endpoint.call("load_lora_adapter", {"lora_name": name, "lora_path": folder}, Updated)

    async def unload_adapter(self, endpoint: Endpoint, name: str) -> None:
        await endpoint.call("unload_lora_adapter", {"lora_name": name}, Updated)

    async def receivers(self) -> Receivers:
        infos = await self._infos()
        hosts = (host for endpoint in infos if not is_loopback(host := urlsplit(endpoint.url).hostname or ""))
        on_gpu = all(info.device == "cuda" for info in infos.values())
        # NCCL refuses members of different versions, and only an engine in our own environment surely has ours.
        takes_nccl = on_gpu and self.config.launch and not self.config.engine_python
        count = sum(info.tp_size for info in infos.values())
        return Receivers(count=count, host=next(hosts, None), takes_nccl=bool(takes_nccl))

    async def receive(self, weights: Weights, broadcast: Broadcast) -> None:
        if weights.adapter:
            raise bad_request("SGLang takes no adapter by broadcast; push its folder")
        infos = await self._infos()
        *firsts, size = itertools.accumulate((info.tp_size for info in infos.values()), initial=1)
        if size - 1 != broadcast.receivers:
            message = f"the broadcast is for {broadcast.receivers} receivers, but there are {size - 1}"
            raise MeshError(ErrorType.BAD_WEIGHTS, message, status=409, retryable=True)
        await require_listening(broadcast)
        first_rank = dict(zip(infos, firsts, strict=True))
        # We see the processes of launched engines, and a lone engine keeps no other waiting.
        limits_calls = len(infos) > 1 and not self.config.launch

        async def join(endpoint: Endpoint, weights: Weights) -> None:
            await self._receivers[endpoint].receive(broadcast, first_rank[endpoint], limits_calls=limits_calls)

        await self._switch_all(weights, list(infos), join, together=True)

    @cached_property
    def _receivers(self) -> dict[Endpoint, Receiver]:
        return {endpoint: Receiver(endpoint) for endpoint in self.upstream.endpoints}

    async def _infos(self) -> dict[Endpoint, _ServerInfo]:
        return {endpoint: await self._info(endpoint) for endpoint in await self.survey.answering()}

    async def _info(self, endpoint: Endpoint) -> _ServerInfo:
        return _ServerInfo.model_validate(await endpoint.call("server_info", None, _ServerInfo))


def lora_flags(adapter: AdapterShape) -> list[str]:
    # The model without an adapter takes one of the two places.
    room = ["--max-lora-rank", str(adapter.rank), "--max-loras-per-batch", "2"]
    return ["--enable-lora", "--lora-target-modules", *sorted(adapter.modules), *room]


class SGLangModel(ServedModel):
    engine_type = SGLang
    config: SGLangConfig

    def grammar_flags(self) -> list[str]:
        """With llguidance, it does not start unless that can read its tokenizer. It may load Mistral's own class."""
        model = self.model
        is_chosen = flag_values(self.config.engine_args, SGLang.grammar_flag[0])
        if is_chosen or self.template.family is FAMILIES["mistral"] or len(model.tokenizer) > model.vocabulary_size:
            return []
        try:
            self.grammars.compiler()
        except GrammarError:
            return []
        return list(SGLang.grammar_flag)
