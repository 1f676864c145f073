"""An engine that runs as its own HTTP server: one or more that we launch, or that are already running."""

import asyncio
import logging
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import BeforeValidator, Field, SecretStr, model_validator

from models_servers.hosted.model import EndpointConfig, short_block_fallbacks
from models_servers.hosted.upstream import Endpoint, Upstream, UpstreamError
from models_servers.tokens.engine import Chunk, Engine, Job, Token, Weights, weights_missing
from models_servers.tokens.engine_process import EngineProcess, device_slices
from models_servers.tokens.model import TokenConfig, TokenModel
from ng_core.config.schema import Count, Operational, Urls
from ng_core.config.settings import LOOPBACK
from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError, UsageError, did_you_mean
from ng_core.protocol.wire import Body

if TYPE_CHECKING:
    from ng_core.modeling.language_model import Description

logger = logging.getLogger(__name__)
# A streamed reply is asked for in pieces that grow, each extending the last, which the engine has in its cache.
_FIRST_PIECE, _LARGEST_PIECE = 4, 64
_PROBE_SECONDS = 20
# An engine's label after a push, while it is unknown which weights it has, and while it has given up its memory.
_PUSHED, CHANGING, RELEASED = re.compile(r"\d+-[0-9a-f]{12}$"), "changing", "released"
_TP_FLAG = re.compile(r"(--tp|--tp-size|-tp|--tensor-parallel-size)(=|$)")
Word = Annotated[str, BeforeValidator(lambda word: str(word) if type(word) in (int, float) else word)]
Loader = Callable[[Endpoint, Weights], Awaitable[None]]


class ServedConfig(TokenConfig, EndpointConfig):
    aliases: ClassVar[dict[str, str]] = {"model": "model_name"}

    base_url: Annotated[Urls, Operational] = Field(default_factory=list)
    api_key: SecretStr | None = None
    tokenizer: str | None = None
    launch: Annotated[bool, Operational] = False
    engines: Annotated[Count, Operational] = 1
    tp_size: Annotated[Count, Operational] = 1
    engine_args: list[Word] = Field(default_factory=list)
    engine_env: Annotated[dict[str, Word], Operational] = Field(default_factory=dict)
    engine_python: Annotated[str | None, Operational] = None

    @property
    def model_files(self) -> str:
        return self.tokenizer or self.model_name

    def engine_flags(self, port: int, tp_flag: str) -> list[str]:
        """For an engine that we launch. The user's come last, so that they win."""
        revision = ["--revision", self.revision] if self.revision else []
        parallel = [tp_flag, str(self.tp_size)] if self.tp_size > 1 else []
        return ["--host", LOOPBACK, "--port", str(port), *revision, *parallel, *self.engine_args]

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        found = short_block_fallbacks(fields, variables, "base_url", "api_key")
        return {name: value for name, value in found.items() if name == "model_name" or not fields.get("launch")}

    @model_validator(mode="after")
    def _attach_or_launch(self) -> "ServedConfig":
        if self.launch == bool(self.base_url):
            raise ValueError("set either base_url, to use running engines, or `launch: true`, to start one")
        if not self.launch and (self.engine_args or self.engine_env or self.engine_python):
            raise ValueError("engine_args, engine_env and engine_python need `launch: true`")
        if not self.launch and self.engines * self.tp_size > 1:
            raise ValueError("engines and tp_size need `launch: true`; list running engines in base_url")
        if self.engines * self.tp_size > 1 and any(map(_TP_FLAG.match, self.engine_args)):
            raise ValueError("set the tensor-parallel size with tp_size, not in engine_args")
        if self.replicas > 1:
            raise ValueError("one process must order the weight updates; list several engines in base_url instead")
        return self


@dataclass(frozen=True)
class Piece:
    """What one request to an engine gave. Its tokens' versions are set from `label` afterwards."""

    tokens: list[Token]
    label: str | None
    aborted: bool
    cached_tokens: int = 0


class _ModelCard(Body):
    id: str
    max_model_len: int


class _Models(Body):
    data: list[_ModelCard] = Field(min_length=1)


class ServedEngine(Engine):
    """A subclass speaks one engine's routes."""

    name: ClassVar[str]
    # Positions of the context that the engine keeps for itself.
    reserved: ClassVar[int] = 0
    window = 0

    def __init__(self, upstream: Upstream, config: ServedConfig, end_tokens: frozenset[int]) -> None:
        self.upstream, self.config, self.end_tokens = upstream, config, sorted(end_tokens)
        self.processes: dict[Endpoint, EngineProcess] = {}
        self.weights: Weights | None = None
        # Held while weights change. Requests pass through it, so none starts meanwhile.
        self._gate = asyncio.Lock()
        self._busy = dict.fromkeys(upstream.endpoints, 0)
        self._windows: dict[Endpoint, int] = {}
        # The engines that are known to have the right weights.
        self._sound: set[Endpoint] = set()
        # Clear while the engines have given up their memory.
        self._awake = asyncio.Event()
        self._awake.set()

    @staticmethod
    def command(config: ServedConfig, port: int) -> tuple[list[str], dict[str, str]]:
        """The interpreter's arguments and the environment that start the engine."""
        raise NotImplementedError

    async def sample(self, endpoint: Endpoint, job: Job) -> Piece:
        raise NotImplementedError

    async def label_of(self, endpoint: Endpoint) -> str | None:
        raise NotImplementedError

    async def abort_all(self, endpoint: Endpoint) -> None:
        raise NotImplementedError

    async def flush_cache(self, endpoint: Endpoint) -> bool:
        """Empty the prefix cache. False if requests still use it."""
        raise NotImplementedError

    async def reload(self, endpoint: Endpoint, weights: Weights) -> None:
        """Load the weights, empty the prefix cache and set the label."""
        raise NotImplementedError

    async def connect(self) -> None:
        """Wait until one engine answers. The context length is the least among those that do."""
        for waited in range(2**31):
            for error in await asyncio.gather(*map(self._probe, self.upstream.endpoints), return_exceptions=True):
                if error and not (isinstance(error, UpstreamError) and error.type == "upstream_unavailable"):
                    raise UsageError(f"can't use this as {self.name}: {error}")
                if error and waited % 30 == 0:
                    logger.warning("waiting for %s: %s", self.name, error)
            if self._windows:
                self.window = min(self._windows.values())
                return
            await asyncio.sleep(1)

    async def generate(self, job: Job) -> AsyncGenerator[Chunk, None]:
        ids: list[int] = []
        while left := job.max_tokens - len(ids):
            asked = min(left, max(_FIRST_PIECE, min(len(ids), _LARGEST_PIECE))) if job.streamed else left
            seed = None if job.seed is None else job.seed + len(ids)
            rollout_seed = None if job.rollout_seed is None else job.rollout_seed + len(ids)
            prompt = job.prompt.followed_by(ids)
            rest = replace(job, prompt=prompt, max_tokens=asked, seed=seed, rollout_seed=rollout_seed)
            piece = await self.upstream.retrying(partial(self._attempt, rest), job.rollout)
            version = int(match[0]) if (match := re.match(r"\d+", piece.label or "")) else 0
            yield Chunk([token._replace(version=version) for token in piece.tokens], piece.cached_tokens)
            ids += [token.id for token in piece.tokens]
            if not piece.aborted and len(piece.tokens) < asked:
                return

    async def _attempt(self, job: Job, endpoint: Endpoint) -> Piece:
        await self._wait_until_awake()
        if process := self.processes.get(endpoint):
            await process.ready.wait()
        if endpoint not in self._sound:
            await self._probe(endpoint)
        async with self._gate:
            if not self._awake.is_set():
                return Piece([], None, aborted=True)
            if endpoint not in self._sound:
                await self._repair(endpoint)
            self._busy[endpoint] += 1
        try:
            piece = await self.sample(endpoint, job)
        except UpstreamError as error:
            error.message = f"{self.name} at {error.message}"
            self._sound -= {endpoint} if error.retryable else set()
            raise
        finally:
            self._busy[endpoint] -= 1
        if piece.aborted and not self._gate.locked():
            raise UpstreamError("upstream_unavailable", f"{endpoint.url} aborted a request", status=502, retryable=True)
        if self.weights is None or piece.label == self.weights.label:
            return piece
        # The engine has restarted unnoticed. What it sampled from other weights is dropped.
        self._sound.discard(endpoint)
        return Piece([], None, aborted=True)

    async def _wait_until_awake(self) -> None:
        try:
            async with asyncio.timeout(self.config.timeout):
                await self._awake.wait()
        except TimeoutError:
            message = f"{self.name} has released its memory to a trainer, and waits for the next weights"
            raise weights_missing(message) from None

    async def load(self, weights: Weights) -> None:
        await self._switch_all(weights, await self._answering(), self.reload)

    async def restore(self, weights: Weights) -> None:
        self.weights = weights

    async def _answering(self) -> list[Endpoint]:
        """Outside the gate, so that a silent engine holds up no request to the others."""
        for process in self.processes.values():
            await process.ready.wait()
        endpoints = self.upstream.endpoints
        probes = await asyncio.gather(*map(self._probe, endpoints), return_exceptions=True)
        if all(probes):
            raise MeshError("bad_weights", f"no {self.name} can take weights: {probes[0]}", status=502, retryable=True)
        for error in filter(None, probes):
            logger.warning("an engine is left out, and gets its weights when it is back: %s", error)
        return [endpoint for endpoint, error in zip(endpoints, probes, strict=True) if not error]

    async def _switch_all(self, weights: Weights, endpoints: list[Endpoint], load: Loader) -> None:
        async with self._gate:
            self._sound.clear()
            ends = await asyncio.gather(*(self._switch(e, weights, load) for e in endpoints), return_exceptions=True)
            errors = [error for error in ends if error]
            if not self._sound:
                # A broadcast fails for all if one member dies.
                again = weights.folder is None or getattr(errors[0], "retryable", False)
                message = f"{self.name} did not load the weights: {errors[0]}"
                raise MeshError("bad_weights", message, status=502, retryable=again)
            for error in errors:
                logger.warning("an engine missed version %d, and gets it when it is back: %s", weights.version, error)
            self.weights, self.missing = weights, None
            self._awake.set()

    async def _drain(self, endpoint: Endpoint) -> None:
        """Aborted requests come back with what they have, and go on from there when the gate opens."""
        while self._busy[endpoint]:
            await self.abort_all(endpoint)
            await asyncio.sleep(0.05)

    async def _await_idle(self, endpoint: Endpoint) -> None:
        """Requests whose callers have hung up may still run. It flushes its cache only once they have ended."""
        for _ in range(600):
            if await self.flush_cache(endpoint):
                return
            await self.abort_all(endpoint)
            await asyncio.sleep(0.1)
        raise MeshError("engine_error", f"{endpoint.url} is too busy to empty its prefix cache", status=502)

    async def _set_label(self, endpoint: Endpoint, label: str) -> None:
        await endpoint.call("update_weight_version", {"new_version": label}, None)

    async def _switch(self, endpoint: Endpoint, weights: Weights, load: Loader) -> None:
        await self._drain(endpoint)
        await load(endpoint, weights)
        if await self.label_of(endpoint) != weights.label:
            raise MeshError("engine_error", f"{endpoint.url} does not report the version that it was given", status=502)
        self._sound.add(endpoint)

    async def _probe(self, endpoint: Endpoint) -> None:
        """See that it answers soon, and the first time that it serves our model."""
        try:
            cards = (await asyncio.wait_for(endpoint.call("v1/models", None, _Models), _PROBE_SECONDS))["data"]
        except TimeoutError:
            message = f"{endpoint.url} did not answer in {_PROBE_SECONDS} s"
            raise UpstreamError("upstream_unavailable", message, status=502, retryable=True) from None
        if endpoint in self._windows:
            return
        names, window = [card["id"] for card in cards], cards[0]["max_model_len"] - self.reserved
        # A tokenizer of another model would give nonsense without an error. SGLang renames itself at a push.
        if not (self.config.model_name in names or self.config.tokenizer or _is_ours(await self._label(endpoint))):
            hint = did_you_mean(self.config.model_name, names)
            raise _unusable(f"{endpoint.url} does not serve '{self.config.model_name}'{hint}")
        if window < self.window:
            raise _unusable(f"{endpoint.url} has a shorter context than the other engines")
        self._windows[endpoint] = window

    async def _repair(self, endpoint: Endpoint) -> None:
        """Before an engine's first sample, and after it has failed or missed an update."""
        label = await self._label(endpoint)
        if self.weights and label != self.weights.label:
            logger.warning("%s does not have version %d; loading it", endpoint.url, self.weights.version)
            try:
                self.weights.require_intact()
            except MeshError as error:
                self.missing = error
                raise
            await self._switch(endpoint, self.weights, self.reload)
        elif label in (CHANGING, RELEASED):
            await self._switch(endpoint, Weights(0, "default", self.config.model_name, []), self.reload)
        elif not self.weights and _PUSHED.match(label):
            fix = "restart the engine, or push weights to this server"
            raise _unusable(
                f"{endpoint.url} holds version {label} from another run, not the model's own weights; {fix}"
            )
        self._sound.add(endpoint)

    async def _label(self, endpoint: Endpoint) -> str:
        try:
            return await self.label_of(endpoint) or ""
        except UpstreamError as error:
            if error.type != "upstream_not_found":  # As from a vLLM that takes no weights.
                raise
        return ""


def _is_ours(label: str) -> bool:
    return label in (CHANGING, RELEASED) or bool(_PUSHED.match(label))


def _unusable(message: str) -> UpstreamError:
    return UpstreamError("upstream_not_found", message, status=502)


class ServedModel(TokenModel):
    engine_type: ClassVar[type[ServedEngine]]
    config: ServedConfig

    @asynccontextmanager
    async def start_engine(self, model: "Description") -> AsyncIterator[ServedEngine]:
        config = self.config
        async with AsyncExitStack() as stack:
            processes = []
            if config.launch:
                visible = (os.environ | config.engine_env).get("CUDA_VISIBLE_DEVICES")
                for devices in device_slices(visible, config.engines, config.tp_size):
                    environment = config.engine_env | devices
                    processes.append(EngineProcess(self.engine_type.name, config.engine_python, environment))
            urls = [process.url for process in processes] or [url.removesuffix("/v1") for url in config.base_url]
            upstream = await stack.enter_async_context(aclosing(config.upstream(self, urls, config.api_key, {})))
            engine = self.engine_type(upstream, config, model.end_tokens)
            engine.processes = dict(zip(upstream.endpoints, processes, strict=False))
            for endpoint, process in engine.processes.items():
                await stack.enter_async_context(process.running(*engine.command(config, process.port), endpoint))
            await asyncio.gather(*(process.started() for process in processes))
            await engine.connect()
            yield engine
