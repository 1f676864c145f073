"""Switching and releasing the weights of served engines, while requests to them wait."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from models_servers.hosted.upstream import Endpoint
from models_servers.tokens.engine import Weights, weights_missing
from models_servers.tokens.engine_watch import EngineWatch
from models_servers.tokens.served_config import ServedConfig
from models_servers.tokens.served_lora import AdapterShape
from models_servers.tokens.served_routes import (
    CHANGING,
    PUSHED,
    RELEASED,
    STARTING,
    EngineRoutes,
    unusable,
)
from models_servers.tokens.served_survey import Survey
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request

logger = logging.getLogger(__name__)
Loader = Callable[[Endpoint, Weights], Awaitable[None]]


class WeightSwitcher:
    """It knows which engines hold the current weights, and admits a request only to one that does."""

    def __init__(
        self,
        routes: EngineRoutes,
        survey: Survey,
        watch: EngineWatch,
        config: ServedConfig,
        wanted_adapter: AdapterShape | None,
    ) -> None:
        self._routes = routes
        self._survey = survey
        self._watch = watch
        self._config = config
        self._wanted_adapter = wanted_adapter
        # None until the first push, while the engines have the model's own.
        self.current: Weights | None = None
        # The engines that are known to have the current weights.
        self._verified: set[Endpoint] = set()
        # The engines that are known to hold the model's own weights, which an adapter needs beneath it.
        self._has_base_weights: set[Endpoint] = set()
        self._in_flight = Counter[Endpoint]()
        # Those of them that could not go on after an abort.
        self._uninterrupted = Counter[Endpoint]()
        # Held while weights change. Requests pass through it, so none starts meanwhile.
        self._gate = asyncio.Lock()
        # Clear while the engines have given up their memory.
        self._awake = asyncio.Event()
        self._awake.set()

    @property
    def is_switching(self) -> bool:
        return self._gate.locked()

    async def wait_until_awake(self) -> None:
        try:
            async with asyncio.timeout(self._config.timeout):
                await self._awake.wait()
        except TimeoutError:
            message = f"{self._routes.name} has released its memory to a trainer, and waits for the next weights"
            raise weights_missing(message) from None

    async def admit(self, endpoint: Endpoint) -> bool:
        """Count a request in, once its engine has the right weights. False if the engines have gone to sleep."""
        if endpoint not in self._verified:
            await self._survey.probe(endpoint)
        async with self._gate:
            if not self._awake.is_set():
                return False
            if endpoint not in self._verified:
                # It loads alone, so the others' answers say nothing of how long that may take.
                with self._watch.excusing([endpoint]):
                    await self._repair(endpoint)
            self._in_flight[endpoint] += 1
        return True

    def finish(self, endpoint: Endpoint) -> None:
        """Count out a request that was admitted."""
        self._in_flight[endpoint] -= 1

    @contextmanager
    def uninterrupted(self, endpoint: Endpoint) -> Iterator[None]:
        """New weights wait for such a request. To sample it again would favour short replies."""
        self._uninterrupted[endpoint] += 1
        try:
            yield
        finally:
            self._uninterrupted[endpoint] -= 1

    def distrust(self, endpoint: Endpoint) -> None:
        """Have this engine's weights checked before its next request."""
        self._verified.discard(endpoint)

    async def switch_all(self, weights: Weights, endpoints: list[Endpoint], load: Loader, *, together: bool) -> None:
        """Have `load` put the weights into each engine. It fails only if none of them takes the weights.

        Engines that load `together` wait for each other, so one's failure is the failure of all.
        """
        async with self._gate:
            self._verified.clear()
            switch = self._switch_together if together else self._switch_each
            with self._excusing_launched(endpoints):
                errors = await switch(endpoints, weights, load)
            if not self._verified:
                if isinstance(errors[0], MeshError) and errors[0].type == ErrorType.WEIGHTS_NOT_FOUND:
                    raise errors[0]
                # A broadcast fails for all if one member dies.
                retryable = weights.folder is None or getattr(errors[0], "retryable", False)
                message = f"{self._routes.name} did not load the weights: {errors[0]}"
                raise MeshError(ErrorType.BAD_WEIGHTS, message, status=502, retryable=retryable)
            for error in errors:
                logger.warning("an engine missed version %d, and gets it when it is back: %s", weights.version, error)
            self.current = weights
            self._awake.set()

    async def load_files(self, endpoint: Endpoint, weights: Weights) -> None:
        assert weights.folder
        if not weights.adapter:
            await self._routes.load_folder(endpoint, weights.folder)
            return
        if endpoint not in self._has_base_weights:
            await self._routes.load_folder(endpoint, await asyncio.to_thread(self._starting_weights))
            self._has_base_weights.add(endpoint)
        await self._routes.load_adapter(endpoint, weights.label, weights.folder)

    async def release_all(self) -> None:
        """Free the GPUs' memory, and hold all requests until the next weights."""
        endpoints = await self._survey.answering()
        for endpoint in endpoints:
            setup = self._survey.setups[endpoint]
            if setup.on_gpu and setup.frees_memory is False:
                raise bad_request(
                    f"{self._routes.name} at {endpoint.url} can't give up its GPU's memory. "
                    f"Start it with {self._routes.sleep_flag}, or set the trainer's `collocated: false` "
                    "if the two fit side by side"
                )
        async with self._gate:
            self._awake.clear()
            self._verified.clear()
            with self._excusing_launched(endpoints):
                outcomes = await asyncio.gather(*map(self._release, endpoints), return_exceptions=True)
            for error in filter(None, outcomes):
                raise error

    def _excusing_launched(self, endpoints: list[Endpoint]) -> AbstractContextManager[None]:
        """We would see it if their processes froze, so one that is slower than the others is only busy."""
        return self._watch.excusing(endpoints if self._config.launch else ())

    async def _switch_each(self, endpoints: list[Endpoint], weights: Weights, load: Loader) -> list[BaseException]:
        outcomes = await asyncio.gather(*(self._switch(e, weights, load) for e in endpoints), return_exceptions=True)
        return [error for error in outcomes if error]

    async def _switch_together(self, endpoints: list[Endpoint], weights: Weights, load: Loader) -> list[BaseException]:
        # An engine that is waiting for a dead one can't be called back, so none begins until all are ready to.
        all_ready = asyncio.Barrier(len(endpoints))

        async def load_with_the_others(endpoint: Endpoint, weights: Weights) -> None:
            await all_ready.wait()
            await load(endpoint, weights)

        try:
            async with asyncio.TaskGroup() as switches:
                for endpoint in endpoints:
                    switches.create_task(self._switch(endpoint, weights, load_with_the_others))
        except ExceptionGroup as failure:
            self._verified.clear()
            self._watch.require_answers()
            return list(failure.exceptions)
        return []

    async def _release(self, endpoint: Endpoint) -> None:
        await self._drain(endpoint)
        if await self._routes.label_of(endpoint) == RELEASED:
            return
        await self._await_idle(endpoint)
        await self._mark_changing(endpoint)
        for_adapter = self._survey.serves(self._wanted_adapter)
        if not (for_adapter and self._survey.setups[endpoint].keeps_weights):
            self._has_base_weights.discard(endpoint)
        await self._routes.release(endpoint, for_adapter=for_adapter)
        await self._routes.set_label(endpoint, RELEASED)

    async def _drain(self, endpoint: Endpoint) -> None:
        """Aborted requests come back with what they have, and go on from there when the gate opens."""
        while self._in_flight[endpoint]:
            if not self._uninterrupted[endpoint]:
                await self._routes.abort_all(endpoint)
            await asyncio.sleep(0.05)

    async def _await_idle(self, endpoint: Endpoint) -> None:
        """Requests whose callers have hung up may still run. It flushes its cache only once they have ended."""
        for _ in range(600):
            if await self._routes.flush_cache(endpoint):
                return
            await self._routes.abort_all(endpoint)
            await asyncio.sleep(0.1)
        raise MeshError(ErrorType.ENGINE_ERROR, f"{endpoint.url} is too busy to empty its prefix cache")

    async def _mark_changing(self, endpoint: Endpoint) -> str | None:
        """So that it does not pass for having its old weights, whatever breaks off. Returns the label that it had."""
        label = await self._routes.label_of(endpoint)
        if label == STARTING:
            self._has_base_weights.add(endpoint)
            # Its owner may have restarted it with other flags.
            self._survey.setups[endpoint] = await self._routes.inspect(endpoint)
        await self._routes.set_label(endpoint, CHANGING)
        return label

    async def _switch(self, endpoint: Endpoint, weights: Weights, load: Loader) -> None:
        await self._drain(endpoint)
        label = await self._mark_changing(endpoint)
        if label != RELEASED:
            await self._await_idle(endpoint)
        await self._routes.begin_change(endpoint, is_released=label == RELEASED)
        if self._survey.setups[endpoint].lora:
            for card in await self._routes.cards(endpoint):
                if PUSHED.match(card["id"]):
                    await self._routes.unload_adapter(endpoint, card["id"])
        if not weights.adapter:
            self._has_base_weights.discard(endpoint)
        await load(endpoint, weights)
        await self._routes.end_change(endpoint)
        await self._await_idle(endpoint)
        await self._routes.set_label(endpoint, weights.label)
        if await self._routes.label_of(endpoint) != weights.label:
            raise MeshError(ErrorType.ENGINE_ERROR, f"{endpoint.url} does not report the version that it was given")
        self._verified.add(endpoint)

    def _starting_weights(self) -> str:
        """A name or folder from which an engine loads the model's own weights again."""
        name = self._config.model_name if self._config.launch else self._config.model_files
        if Path(name).is_dir() or not self._config.revision:
            return name
        # The routes that load weights take no revision.
        from huggingface_hub import snapshot_download

        return str(snapshot_download(name, revision=self._config.revision, allow_patterns=["*.safetensors", "*.json"]))

    async def _repair(self, endpoint: Endpoint) -> None:
        """Before an engine's first sample, and after it has failed or missed an update."""
        label = await self._routes.label_or_empty(endpoint)
        if self.current and label != self.current.label:
            logger.warning("%s does not have version %d; loading it", endpoint.url, self.current.version)
            self.current.require_intact()
            await self._switch(endpoint, self.current, self.load_files)
        elif label in (CHANGING, RELEASED):
            folder = await asyncio.to_thread(self._starting_weights)
            await self._switch(endpoint, Weights(0, STARTING, folder, []), self.load_files)
        elif not self.current and PUSHED.match(label):
            fix = "restart the engine, or push weights to this server"
            raise unusable(f"{endpoint.url} holds version {label} from another run, not the model's own weights; {fix}")
        self._verified.add(endpoint)
