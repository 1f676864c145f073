"""An engine that runs as its own HTTP server: one or more that we launch, or that are already running."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from models_servers.hosted.upstream import Endpoint, Upstream, UpstreamError
from models_servers.tokens.engine import Chunk, Engine, Job, Token, Weights, weights_missing
from models_servers.tokens.engine_gpus import gpus_behind
from models_servers.tokens.engine_orders import WeightOrders
from models_servers.tokens.engine_process import EngineProcess
from models_servers.tokens.served_config import ServedConfig
from models_servers.tokens.served_lora import AdapterShape, LoraSupport
from ng_core.jsontext import Json
from ng_core.modeling.weights import adapted_layer, shapes_in
from ng_core.protocol.errors import MeshError, UsageError, bad_request, did_you_mean
from ng_core.protocol.weights import Abilities, SharedTensors
from ng_core.protocol.wire import Body

logger = logging.getLogger(__name__)
# A streamed reply is asked for in pieces that grow, each extending the last, which the engine has in its cache.
_FIRST_PIECE, _LARGEST_PIECE = 4, 64
_PROBE_SECONDS = 20
# An engine's label after a push. An adapter is loaded under that name too.
_PUSHED = re.compile(r"\d+-[0-9a-f]{12}$")
# Its label as it starts, while it is unknown which weights it has, and while it has given up its memory.
STARTING, CHANGING, RELEASED = "default", "changing", "released"
Loader = Callable[[Endpoint, Weights], Awaitable[None]]
Dtype = Literal["float32", "float16", "bfloat16"]
# By the names that the engines' flags take.
DTYPES: dict[str, Dtype] = {
    "float32": "float32",
    "float": "float32",
    "float16": "float16",
    "half": "float16",
    "bfloat16": "bfloat16",
}
_COARSEST_FIRST: tuple[Dtype | None, ...] = (None, "bfloat16", "float16", "float32")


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
class Launch:
    """An engine that we run."""

    process: EngineProcess
    arguments: list[str]
    visible_gpus: list[str]
    orders: WeightOrders


@dataclass(frozen=True)
class Piece:
    """What one request to an engine gave. Its tokens' versions are set from `label` afterwards."""

    tokens: list[Token]
    label: str | None
    aborted: bool
    cached_tokens: int = 0


class _ModelCard(Body):
    id: str
    # An adapter has none.
    max_model_len: int | None = None


class _Models(Body):
    data: list[_ModelCard] = Field(min_length=1)


class ServedEngine(Engine):
    """A subclass speaks one engine's routes."""

    name: ClassVar[str]
    # Positions of the context that the engine keeps for itself.
    reserved: ClassVar[int] = 0
    # Without it, the engine keeps its memory.
    sleep_flag: ClassVar[str]
    window = 0

    def __init__(
        self, upstream: Upstream, config: ServedConfig, end_tokens: frozenset[int], adapter: AdapterShape | None
    ) -> None:
        """`adapter` is the one that a trainer would like to push."""
        self.upstream = upstream
        self.config = config
        self.end_tokens = sorted(end_tokens)
        self._wanted_adapter = adapter
        self.launches: dict[Endpoint, Launch] = {}
        self._setups: dict[Endpoint, Setup] = {}
        self._gpus: dict[Endpoint, list[str]] = {}
        # The engines that are known to hold the model's own weights, which an adapter needs beneath it.
        self._unchanged: set[Endpoint] = set()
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

    @classmethod
    def command(
        cls, config: ServedConfig, port: int, *, on_gpu: bool = True, adapter: AdapterShape | None = None
    ) -> tuple[list[str], dict[str, str]]:
        """The interpreter's arguments and the environment that start the engine."""
        raise NotImplementedError

    @classmethod
    def can_apply(cls, adapter: AdapterShape) -> bool:
        """Whether an engine that was started for this adapter would apply all of it."""
        raise NotImplementedError

    async def inspect(self, endpoint: Endpoint) -> Setup:
        raise NotImplementedError

    async def sample(self, endpoint: Endpoint, job: Job, adapter: str | None) -> Piece:
        """`adapter` is the name of the one to sample with."""
        raise NotImplementedError

    async def label_of(self, endpoint: Endpoint) -> str | None:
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

    def abilities(self) -> Abilities:
        dtypes = (setup.dtype for setup in self._setups.values())
        takes_adapters = self._serves(self._wanted_adapter)
        return Abilities(
            # An engine reads an adapter only from a folder.
            memory_names="checkpoint" if self._reads_memory() and not takes_adapters else None,
            takes_adapters=takes_adapters,
            gpus=sorted({gpu for gpus in self._gpus.values() for gpu in gpus}),
            can_sleep=not any(setup.on_gpu and setup.frees_memory is False for setup in self._setups.values()),
            dtype=min(dtypes, key=_COARSEST_FIRST.index, default=None),
        )

    async def connect(self) -> None:
        """Wait until one engine answers. The context length is the least among those that do."""
        for waited in range(2**31):
            for error in await asyncio.gather(*map(self._probe, self.upstream.endpoints), return_exceptions=True):
                if error and not (isinstance(error, UpstreamError) and error.type == "upstream_unavailable"):
                    raise UsageError(f"can't use this as {self.name}: {error}")
                if error and waited % 30 == 0:
                    logger.warning("waiting for %s: %s", self.name, error)
            if self._windows:
                break
            await asyncio.sleep(1)
        self.window = min(self._windows.values())
        if self.config.lora and not self._serves(self._wanted_adapter):
            logger.warning("%s can't serve the trainer's adapter, so that is merged into whole weights", self.name)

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
        if launch := self.launches.get(endpoint):
            await launch.process.ready.wait()
        if endpoint not in self._sound:
            await self._probe(endpoint)
        async with self._gate:
            if not self._awake.is_set():
                return Piece([], None, aborted=True)
            if endpoint not in self._sound:
                await self._repair(endpoint)
            self._busy[endpoint] += 1
        try:
            piece = await self._sample_current(endpoint, job)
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

    async def _sample_current(self, endpoint: Endpoint, job: Job) -> Piece:
        adapter = self.weights.label if self.weights and self.weights.adapter else None
        try:
            return await self.sample(endpoint, job, adapter)
        except UpstreamError as error:
            # An engine that has restarted refuses the name of the adapter that it has lost.
            if adapter and not error.retryable and (label := await self._label(endpoint)) != adapter:
                return Piece([], label, aborted=False)
            raise

    async def _wait_until_awake(self) -> None:
        try:
            async with asyncio.timeout(self.config.timeout):
                await self._awake.wait()
        except TimeoutError:
            message = f"{self.name} has released its memory to a trainer, and waits for the next weights"
            raise weights_missing(message) from None

    async def load(self, weights: Weights) -> None:
        endpoints = await self._answering()
        if weights.adapter and not self._serves(_shape_of(weights)):
            raise bad_request(f"{self.name} was not started for an adapter of this rank on these layers")
        await self._switch_all(weights, endpoints, self._load_files)

    async def copy(self, weights: Weights, shared: SharedTensors) -> None:
        if weights.adapter or not self._reads_memory():
            raise bad_request(f"{self.name} takes only whole weights from shared memory, and only with `launch: true`")

        async def load(endpoint: Endpoint, weights: Weights) -> None:
            with self.launches[endpoint].orders.placed(shared):
                await self.load_ordered(endpoint)

        await self._switch_all(weights, await self._answering(), load)

    async def restore(self, weights: Weights) -> None:
        self.weights = weights

    async def sleep(self) -> None:
        endpoints = await self._answering()
        for endpoint in endpoints:
            setup = self._setups[endpoint]
            if setup.on_gpu and setup.frees_memory is False:
                raise bad_request(
                    f"{self.name} at {endpoint.url} can't give up its GPU's memory. Start it with {self.sleep_flag}, "
                    "or set the trainer's `collocated: false` if the two fit side by side"
                )
        async with self._gate:
            self._awake.clear()
            self._sound.clear()
            for error in filter(None, await asyncio.gather(*map(self._release, endpoints), return_exceptions=True)):
                raise error

    def _reads_memory(self) -> bool:
        return bool(self.launches) and all(setup.reads_memory for setup in self._setups.values())

    def _serves(self, adapter: AdapterShape | None) -> bool:
        if not (adapter and self.can_apply(adapter)):
            return False
        return all(setup.lora and setup.lora.covers(adapter) for setup in self._setups.values())

    async def _release(self, endpoint: Endpoint) -> None:
        await self._drain(endpoint)
        if await self.label_of(endpoint) == RELEASED:
            return
        await self._await_idle(endpoint)
        await self._mark_changing(endpoint)
        for_adapter = self._serves(self._wanted_adapter)
        if not (for_adapter and self._setups[endpoint].keeps_weights):
            self._unchanged.discard(endpoint)
        await self.release(endpoint, for_adapter=for_adapter)
        await self._set_label(endpoint, RELEASED)

    async def _answering(self) -> list[Endpoint]:
        """Outside the gate, so that a silent engine holds up no request to the others."""
        for launch in self.launches.values():
            await launch.process.ready.wait()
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
                if isinstance(errors[0], MeshError) and errors[0].type == "weights_not_found":
                    raise errors[0]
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

    async def _mark_changing(self, endpoint: Endpoint) -> str | None:
        """So that it does not pass for having its old weights, whatever breaks off. Returns the label that it had."""
        label = await self.label_of(endpoint)
        if label == STARTING:
            self._unchanged.add(endpoint)
            # Its owner may have restarted it with other flags.
            self._setups[endpoint] = await self.inspect(endpoint)
        await self._set_label(endpoint, CHANGING)
        return label

    async def _switch(self, endpoint: Endpoint, weights: Weights, load: Loader) -> None:
        await self._drain(endpoint)
        label = await self._mark_changing(endpoint)
        if label != RELEASED:
            await self._await_idle(endpoint)
        await self.begin_change(endpoint, is_released=label == RELEASED)
        if self._setups[endpoint].lora:
            for card in await self._cards(endpoint):
                if _PUSHED.match(card["id"]):
                    await self.unload_adapter(endpoint, card["id"])
        if not weights.adapter:
            self._unchanged.discard(endpoint)
        await load(endpoint, weights)
        await self.end_change(endpoint)
        await self._await_idle(endpoint)
        await self._set_label(endpoint, weights.label)
        if await self.label_of(endpoint) != weights.label:
            raise MeshError("engine_error", f"{endpoint.url} does not report the version that it was given", status=502)
        self._sound.add(endpoint)

    async def _load_files(self, endpoint: Endpoint, weights: Weights) -> None:
        assert weights.folder
        if not weights.adapter:
            await self.load_folder(endpoint, weights.folder)
            return
        if endpoint not in self._unchanged:
            await self.load_folder(endpoint, await asyncio.to_thread(self._starting_weights))
            self._unchanged.add(endpoint)
        await self.load_adapter(endpoint, weights.label, weights.folder)

    def _starting_weights(self) -> str:
        """A name or folder from which an engine loads the model's own weights again."""
        name = self.config.model_name if self.config.launch else self.config.model_files
        if Path(name).is_dir() or not self.config.revision:
            return name
        # The routes that load weights take no revision.
        from huggingface_hub import snapshot_download

        return str(snapshot_download(name, revision=self.config.revision, allow_patterns=["*.safetensors", "*.json"]))

    async def _cards(self, endpoint: Endpoint) -> list[Json]:
        """The model's, and then one for each adapter."""
        cards: list[Json] = (await endpoint.call("v1/models", None, _Models))["data"]
        return cards

    async def _probe(self, endpoint: Endpoint) -> None:
        """See that it answers soon, and the first time that it serves our model."""
        try:
            cards = await asyncio.wait_for(self._cards(endpoint), _PROBE_SECONDS)
        except TimeoutError:
            message = f"{endpoint.url} did not answer in {_PROBE_SECONDS} s"
            raise UpstreamError("upstream_unavailable", message, status=502, retryable=True) from None
        if endpoint in self._windows:
            return
        if not cards[0].get("max_model_len"):
            raise _unusable(f"{endpoint.url} does not give its model's max_model_len")
        names = [card["id"] for card in cards]
        window = cards[0]["max_model_len"] - self.reserved
        # A tokenizer of another model would give nonsense without an error. SGLang renames itself at a push.
        if not (self.config.model_name in names or self.config.tokenizer or _is_ours(await self._label(endpoint))):
            hint = did_you_mean(self.config.model_name, names)
            raise _unusable(f"{endpoint.url} does not serve '{self.config.model_name}'{hint}")
        if window < self.window:
            raise _unusable(f"{endpoint.url} has a shorter context than the other engines")
        setup = await self.inspect(endpoint)
        self._gpus[endpoint] = await self._gpus_of(endpoint, setup) if setup.on_gpu else []
        self._setups[endpoint] = setup
        self._windows[endpoint] = window

    async def _gpus_of(self, endpoint: Endpoint, setup: Setup) -> list[str]:
        if launch := self.launches.get(endpoint):
            return [gpu for index, gpu in enumerate(launch.visible_gpus) if index in setup.gpu_indexes]
        return await gpus_behind(endpoint.url)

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
            await self._switch(endpoint, self.weights, self._load_files)
        elif label in (CHANGING, RELEASED):
            folder = await asyncio.to_thread(self._starting_weights)
            await self._switch(endpoint, Weights(0, STARTING, folder, []), self._load_files)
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


def _shape_of(weights: Weights) -> AdapterShape | None:
    assert weights.adapter and weights.folder
    layers = (adapted_layer(name) or name for name in shapes_in(Path(weights.folder)))
    return AdapterShape.of_layers(weights.adapter.rank, layers)


def _is_ours(label: str) -> bool:
    return label in (CHANGING, RELEASED) or bool(_PUSHED.match(label))


def _unusable(message: str) -> UpstreamError:
    return UpstreamError("upstream_not_found", message, status=502)
