"""Which of a model's engines answer, and what each of them can do."""

import asyncio
import logging
import time
from dataclasses import dataclass

from models_servers.hosted.upstream import Endpoint, Upstream, UpstreamError
from models_servers.tokens.engine_gpus import gpus_behind
from models_servers.tokens.engine_orders import WeightOrders
from models_servers.tokens.engine_process import EngineProcess
from models_servers.tokens.engine_silence import SILENT_SECONDS
from models_servers.tokens.engine_watch import EngineWatch
from models_servers.tokens.served_config import ServedConfig
from models_servers.tokens.served_lora import AdapterShape
from models_servers.tokens.served_routes import (
    CHANGING,
    PUSHED,
    RELEASED,
    Dtype,
    EngineRoutes,
    Setup,
    unusable,
)
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, did_you_mean
from ng_core.protocol.weights import Abilities

logger = logging.getLogger(__name__)
_PROBE_SECONDS = 20
_COARSEST_FIRST: tuple[Dtype | None, ...] = (None, "bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Launch:
    """An engine that we run."""

    process: EngineProcess
    arguments: list[str]
    visible_gpus: list[str]
    orders: WeightOrders


class Survey:
    def __init__(
        self,
        routes: EngineRoutes,
        upstream: Upstream,
        config: ServedConfig,
        launches: dict[Endpoint, Launch],
        watch: EngineWatch,
    ) -> None:
        self._routes = routes
        self._upstream = upstream
        self._config = config
        self._launches = launches
        self._watch = watch
        self.setups: dict[Endpoint, Setup] = {}
        self.window = 0
        self._gpus: dict[Endpoint, list[str]] = {}
        self._windows: dict[Endpoint, int] = {}

    async def wait_for_one(self) -> None:
        """Wait until one engine answers. The context length is the least among those that do."""
        for waited in range(2**31):
            for error in await asyncio.gather(*map(self.probe, self._upstream.endpoints), return_exceptions=True):
                if error and not (isinstance(error, UpstreamError) and error.type == ErrorType.UPSTREAM_UNAVAILABLE):
                    raise UsageError(f"can't use this as {self._routes.name}: {error}")
                if error and waited % 30 == 0:
                    logger.warning("waiting for %s: %s", self._routes.name, error)
            if self._windows:
                break
            await asyncio.sleep(1)
        self.window = min(self._windows.values())

    async def answering(self) -> list[Endpoint]:
        """Call it before holding requests back, so that a silent engine holds up none to the others."""
        endpoints = self._upstream.endpoints
        if not self._launches:
            endpoints = [endpoint for endpoint in endpoints if not self._watch.is_passed_over(endpoint)] or endpoints
        probe = self._probe_until_back if self._launches else self.probe
        probes = await asyncio.gather(*map(probe, endpoints), return_exceptions=True)
        if all(probes):
            message = f"no {self._routes.name} can take weights: {probes[0]}"
            raise MeshError(ErrorType.BAD_WEIGHTS, message, status=502, retryable=True)
        for error in filter(None, probes):
            logger.warning("an engine is left out, and gets its weights when it is back: %s", error)
        return [endpoint for endpoint, error in zip(endpoints, probes, strict=True) if not error]

    def abilities(self, wanted_adapter: AdapterShape | None) -> Abilities:
        dtypes = (setup.dtype for setup in self.setups.values())
        takes_adapters = self.serves(wanted_adapter)
        return Abilities(
            # An engine reads an adapter only from a folder.
            memory_names="checkpoint" if self.reads_memory() and not takes_adapters else None,
            takes_adapters=takes_adapters,
            gpus=sorted({gpu for gpus in self._gpus.values() for gpu in gpus}),
            can_sleep=not any(setup.on_gpu and setup.frees_memory is False for setup in self.setups.values()),
            dtype=min(dtypes, key=_COARSEST_FIRST.index, default=None),
        )

    def reads_memory(self) -> bool:
        return bool(self._launches) and all(setup.reads_memory for setup in self.setups.values())

    def serves(self, adapter: AdapterShape | None) -> bool:
        if not (adapter and self._routes.can_apply(adapter)):
            return False
        return all(setup.lora and setup.lora.covers(adapter) for setup in self.setups.values())

    async def probe(self, endpoint: Endpoint) -> None:
        """See that it answers soon, and the first time that it serves our model."""
        try:
            cards = await asyncio.wait_for(self._routes.cards(endpoint), _PROBE_SECONDS)
        except TimeoutError:
            message = f"{endpoint.url} did not answer in {_PROBE_SECONDS} s"
            raise UpstreamError(ErrorType.UPSTREAM_UNAVAILABLE, message) from None
        if endpoint in self._windows:
            return
        if not cards[0].get("max_model_len"):
            raise unusable(f"{endpoint.url} does not give its model's max_model_len")
        names = [card["id"] for card in cards]
        window = cards[0]["max_model_len"] - self._routes.reserved
        # A tokenizer of another model would give nonsense without an error. SGLang renames itself at a push.
        has_right_tokenizer = self._config.model_name in names or self._config.tokenizer
        if not (has_right_tokenizer or _is_ours(await self._routes.label_or_empty(endpoint))):
            hint = did_you_mean(self._config.model_name, names)
            raise unusable(f"{endpoint.url} does not serve '{self._config.model_name}'{hint}")
        if window < self.window:
            raise unusable(f"{endpoint.url} has a shorter context than the other engines")
        setup = await self._routes.inspect(endpoint)
        self._gpus[endpoint] = await self._gpus_of(endpoint, setup) if setup.on_gpu else []
        self.setups[endpoint] = setup
        self._windows[endpoint] = window

    async def _probe_until_back(self, endpoint: Endpoint) -> None:
        """A launched engine that does not answer is about to be started again, and must then be counted in."""
        deadline = time.monotonic() + max(self._config.timeout, 2 * SILENT_SECONDS)
        while True:
            await self._launches[endpoint].process.ready.wait()
            try:
                await self.probe(endpoint)
                if not self._watch.is_passed_over(endpoint):
                    return
            except UpstreamError as error:
                if error.type != ErrorType.UPSTREAM_UNAVAILABLE or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.5)

    async def _gpus_of(self, endpoint: Endpoint, setup: Setup) -> list[str]:
        if launch := self._launches.get(endpoint):
            return [gpu for index, gpu in enumerate(launch.visible_gpus) if index in setup.gpu_indexes]
        return await gpus_behind(endpoint.url)


def _is_ours(label: str) -> bool:
    return label in (CHANGING, RELEASED) or bool(PUSHED.match(label))
