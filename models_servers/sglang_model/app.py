"""SGLang, through its token routes."""

import asyncio
import contextlib
import itertools
import logging
import math
from collections.abc import Iterator
from typing import ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import FiniteFloat, model_validator

from models_servers.hosted.upstream import Endpoint, UpstreamError
from models_servers.tokens.engine import Job, Token, Weights
from models_servers.tokens.served import CHANGING, RELEASED, Piece, ServedConfig, ServedEngine, ServedModel
from ng_core.client.addresses import is_loopback
from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.weights import TORCH_TYPES, Broadcast
from ng_core.protocol.wire import Body

logger = logging.getLogger(__name__)
# SGLang holds all tensors of one call at once, beside its model and its cache.
_BUCKET_ELEMENTS = 2**28


class SGLangConfig(ServedConfig):
    takes_broadcasts: ClassVar[bool] = True

    def extras(self) -> dict[str, str]:
        engine = {"sglang": "sglang"} if self.launch and not self.engine_python else {}
        return {"tokenizer": "transformers jinja2"} | engine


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


class _Setup(Body):
    tp_size: int
    device: str
    enable_memory_saver: bool


class SGLang(ServedEngine):
    name = "SGLang"
    # It refuses a prompt that comes closer than this to the context length.
    reserved = 6
    _has_warned = False

    @staticmethod
    def command(config: ServedConfig, port: int) -> tuple[list[str], dict[str, str]]:
        start = ["-m", "sglang.launch_server", "--model-path", config.model_name, "--log-level-http", "warning"]
        # Otherwise /health samples a token, also while the weights are being replaced or released.
        quiet = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
        return [*start, *config.engine_flags(port, "--tp-size")], quiet

    async def sample(self, endpoint: Endpoint, job: Job) -> Piece:
        if job.seed is not None:
            raise bad_request("SGLang can't honour 'seed'")
        params = {"max_new_tokens": job.max_tokens, "temperature": job.temperature, "top_p": job.top_p}
        # The model's generation config must not bring in settings that the trace knows nothing of.
        params |= {"top_k": job.top_k or -1, "min_p": 0, "repetition_penalty": 1}
        stops = {"stop": job.stop, "stop_token_ids": self.end_tokens, "skip_special_tokens": False}
        logprobs = {"return_logprob": True, "top_logprobs_num": job.top_logprobs}
        body = {"input_ids": job.prompt.ids, "sampling_params": params | stops, **logprobs}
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

    async def flush_cache(self, endpoint: Endpoint) -> bool:
        await self.abort_all(endpoint)
        try:
            await endpoint.call("flush_cache", {}, None)
        except UpstreamError as error:
            if error.status != 400:
                raise
            return False
        return True

    async def reload(self, endpoint: Endpoint, weights: Weights) -> None:
        await self._reclaim_memory(endpoint)
        # It also aborts requests whose callers have hung up, which would keep it from flushing its cache.
        body = {"model_path": weights.folder, "weight_version": weights.label, "abort_all_requests": True}
        await endpoint.call("update_weights_from_disk", body | {"flush_cache": True}, _Updated)

    async def receivers(self) -> Json:
        setups = await self._setups()
        hosts = (host for endpoint in setups if not is_loopback(host := urlsplit(endpoint.url).hostname or ""))
        count, on_gpu = sum(s["tp_size"] for s in setups.values()), all(s["device"] == "cuda" for s in setups.values())
        # NCCL refuses members of different versions, and only an engine in our own environment surely has ours.
        takes_nccl = on_gpu and self.config.launch and not self.config.engine_python
        return {"count": count, "host": next(hosts, None), "takes_nccl": takes_nccl}

    async def receive(self, weights: Weights, broadcast: Broadcast) -> None:
        setups = await self._setups()
        *firsts, size = itertools.accumulate((setup["tp_size"] for setup in setups.values()), initial=1)
        if size - 1 != broadcast.receivers:
            message = f"the broadcast is for {broadcast.receivers} receivers, but there are {size - 1}"
            raise MeshError("bad_weights", message, status=409, retryable=True)
        first_rank, group = dict(zip(setups, firsts, strict=True)), {"group_name": broadcast.name}
        where = {"master_address": broadcast.host, "master_port": broadcast.port, "backend": broadcast.backend}

        async def join(endpoint: Endpoint, weights: Weights) -> None:
            await _require_listening(broadcast)
            await self._reclaim_memory(endpoint)
            await self._await_idle(endpoint)
            # Left open if this server died during a broadcast.
            with contextlib.suppress(UpstreamError):
                await endpoint.call("end_weight_update", {}, None)
            ranks = {"rank_offset": first_rank[endpoint], "world_size": size}
            await endpoint.call("init_weights_update_group", where | ranks | group, _Updated)
            try:
                await self._set_label(endpoint, CHANGING)
                await endpoint.call("begin_weight_update", {}, _Updated)
                for bucket in _buckets(broadcast):
                    await endpoint.call("update_weights_from_distributed", bucket | group, _Updated)
                await endpoint.call("end_weight_update", {}, _Updated)
            finally:
                with contextlib.suppress(UpstreamError):
                    await endpoint.call("destroy_weights_update_group", group, None)
            await self._set_label(endpoint, weights.label)

        await self._switch_all(weights, list(setups), join)

    async def sleep(self) -> None:
        async def release(endpoint: Endpoint) -> None:
            await self._drain(endpoint)
            # On the CPU it has nothing to free, and dies if it is asked to.
            if setups[endpoint]["device"] != "cpu" and await self.label_of(endpoint) != RELEASED:
                await self._await_idle(endpoint)
                await self._set_label(endpoint, CHANGING)
                await endpoint.call("release_memory_occupation", {}, None)
                await self._set_label(endpoint, RELEASED)

        setups = await self._setups()
        if not self._has_warned and any(s["device"] != "cpu" and not s["enable_memory_saver"] for s in setups.values()):
            logger.warning("SGLang frees no memory for the trainer without --enable-memory-saver in engine_args")
            self._has_warned = True
        async with self._gate:
            self._awake.clear()
            self._sound.clear()
            for error in filter(None, await asyncio.gather(*map(release, setups), return_exceptions=True)):
                raise error

    async def _setups(self) -> dict[Endpoint, Json]:
        return {endpoint: await endpoint.call("server_info", None, _Setup) for endpoint in await self._answering()}

    async def _reclaim_memory(self, endpoint: Endpoint) -> None:
        """It comes back empty. SGLang dies if it has released none, as after a restart, so its label says which."""
        if await self.label_of(endpoint) == RELEASED:
            await self._set_label(endpoint, CHANGING)
            await endpoint.call("resume_memory_occupation", {}, None)


async def _require_listening(broadcast: Broadcast) -> None:
    """SGLang would try for half an hour, and serve nothing meanwhile."""
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(broadcast.host, broadcast.port), 20)
    except OSError as error:
        message = f"the sender can't be reached at {broadcast.host}:{broadcast.port}: {error or 'no answer'}"
        raise MeshError("bad_weights", message) from None
    writer.close()


def _buckets(broadcast: Broadcast) -> Iterator[Json]:
    ends = itertools.accumulate(math.prod(shape) for _, _, shape in broadcast.tensors)
    for _, bucket in itertools.groupby(broadcast.tensors, lambda _: next(ends) // _BUCKET_ELEMENTS):
        names, dtypes, shapes = zip(*bucket, strict=True)
        yield {"names": names, "dtypes": [TORCH_TYPES[dtype] for dtype in dtypes], "shapes": shapes}


class SGLangModel(ServedModel):
    engine_type = SGLang
    config: SGLangConfig
