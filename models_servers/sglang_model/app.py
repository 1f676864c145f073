"""SGLang, through its token routes."""

from typing import Literal

from pydantic import FiniteFloat, model_validator

from models_servers.tokens.engine import Job, Token, Weights
from models_servers.tokens.served import Piece, ServedConfig, ServedEngine, ServedModel
from models_servers.upstream import Endpoint
from ng_core.config.settings import LOOPBACK
from ng_core.errors import bad_request
from ng_core.wire import Body


class SGLangConfig(ServedConfig):
    def extras(self) -> dict[str, str]:
        return {"tokenizer": "transformers jinja2"} | (
            {"sglang": "sglang"} if self.launch and not self.engine_python else {}
        )


class _Finish(Body):
    type: Literal["stop", "length", "abort"]


class _Meta(Body):
    finish_reason: _Finish
    weight_version: str | None = None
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


class _Updated(Body):
    success: Literal[True]


class SGLang(ServedEngine):
    name = "SGLang"
    # It refuses a prompt that comes closer than this to the context length.
    reserved = 6

    @staticmethod
    def command(config: ServedConfig, port: int) -> tuple[list[str], dict[str, str]]:
        where = [
            "--model-path",
            config.model_name,
            "--host",
            LOOPBACK,
            "--port",
            str(port),
            "--log-level-http",
            "warning",
        ]
        revision = ["--revision", config.revision] if config.revision else []
        return ["-m", "sglang.launch_server", *where, *revision, *config.engine_args], {}

    async def sample(self, endpoint: Endpoint, job: Job) -> Piece:
        if job.seed is not None:
            raise bad_request("SGLang can't honour 'seed'")
        params = {"max_new_tokens": job.max_tokens, "temperature": job.temperature, "top_p": job.top_p}
        # The model's generation config must not bring in settings that the trace knows nothing of.
        params |= {"top_k": job.top_k or -1, "min_p": 0, "repetition_penalty": 1}
        stops = {"stop": job.stop, "stop_token_ids": self.end_tokens, "skip_special_tokens": False}
        logprobs = {"return_logprob": True, "top_logprobs_num": job.top_logprobs}
        body = {"input_ids": job.prompt, "sampling_params": params | stops, **logprobs}
        meta = (await endpoint.call("generate", body, _Generated))["meta_info"]
        scored = meta.get("output_token_logprobs") or []
        tops = meta.get("output_top_logprobs") or [[] for _ in scored]
        tokens = [
            Token(id, logprob, 0, tuple((other, value) for value, other, _ in top or ()))
            for (logprob, id, _), top in zip(scored, tops, strict=True)
        ]
        return Piece(tokens, meta.get("weight_version"), aborted=meta["finish_reason"]["type"] == "abort")

    async def label_of(self, endpoint: Endpoint) -> str | None:
        return (await endpoint.call("model_info", None, Body)).get("weight_version")

    async def abort_all(self, endpoint: Endpoint) -> None:
        await endpoint.call("abort_request", {"abort_all": True}, None)

    async def reload(self, endpoint: Endpoint, weights: Weights) -> None:
        # It also aborts requests whose callers have hung up, which would keep it from flushing its cache.
        body = {"model_path": weights.folder, "weight_version": weights.label, "abort_all_requests": True}
        await endpoint.call("update_weights_from_disk", body | {"flush_cache": True}, _Updated)


class SGLangModel(ServedModel):
    engine_type = SGLang
    config: SGLangConfig
