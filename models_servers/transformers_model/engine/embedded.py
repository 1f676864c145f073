"""The embedded engine as its server sees it. One thread owns the model, and does what it is asked between steps."""

import asyncio
import contextlib
import logging
import queue
import secrets
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from models_servers.tokens.engine import Chunk, Engine, GenerationRequest, Weights, weights_missing
from models_servers.transformers_model.engine import fast_paths
from models_servers.transformers_model.engine.model_weights import ModelWeights, Update
from models_servers.transformers_model.engine.paged_runner import PagedRunner
from models_servers.transformers_model.engine.sampler import Sampler
from models_servers.transformers_model.engine.scheduler import Limits, Request, Scheduler
from models_servers.transformers_model.engine.separate_runner import SeparateRunner
from models_servers.transformers_model.engine.sight import Sight
from ng_core.modeling.devices import gpu_uuid
from ng_core.modeling.shared_tensors import open_shared
from ng_core.modeling.standalone.rollmesh_shared_block import Unreachable
from ng_core.modeling.vision.processor import PictureProcessor
from ng_core.modeling.vision.seeing import SeeingModel
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.weights import Abilities, SharedTensors

logger = logging.getLogger(__name__)
# Requests that run at once, and tokens of prompts in one step.
_GPU_ROWS = 512
_GPU_CHUNK = 8192
_CPU_ROWS = 64
_CPU_CHUNK = 512


@dataclass(frozen=True)
class EngineOptions:
    """None leaves it to the device."""

    max_rows: int | None = None
    max_cache_tokens: int | None = None
    compiles: bool | None = None
    timeout: float = 3600


class EmbeddedEngine(Engine):
    def __init__(
        self,
        model: PreTrainedModel,
        load_starting_model: Callable[[], PreTrainedModel],
        end_tokens: frozenset[int],
        window: int,
        options: EngineOptions,
        picture_processor: PictureProcessor | None = None,
    ) -> None:
        self._sight = Sight(SeeingModel(model, picture_processor)) if picture_processor else None
        self.window = window
        self._options = options
        self._device = model.device
        self._on_gpu = model.device.type == "cuda"
        self._compiles = self._on_gpu if options.compiles is None else options.compiles
        self._weights = ModelWeights(model.requires_grad_(False), load_starting_model)
        self._abilities = Abilities(
            memory_names="module",
            takes_adapters=True,
            gpus=[gpu_uuid(model.device)] if self._on_gpu else [],
            fits_free_memory=True,
            dtype=str(model.dtype).removeprefix("torch."),  # type: ignore[arg-type]
        )
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._asleep_since: float | None = None
        ready = Future[None]()
        threading.Thread(target=self._serve, args=(model, end_tokens, ready), daemon=True).start()
        ready.result()

    def abilities(self) -> Abilities:
        return self._abilities

    def gauges(self) -> dict[str, float]:
        scheduler = self.scheduler
        gauges = {"batch_size": len(scheduler.running), "requests_set_aside": scheduler.times_set_aside}
        peak = {"peak_gpu_bytes": torch.cuda.max_memory_allocated(self._device)} if self._on_gpu else {}
        return {**gauges, **peak, **scheduler.runner.gauges()}

    async def generate(self, params: GenerationRequest) -> AsyncGenerator[Chunk, None]:
        if self.missing:
            raise self.missing.with_traceback(None)
        if params.prompt.pictures and not isinstance(self.scheduler.runner, PagedRunner):
            raise bad_request("this model's requests are decoded one by one, which is without pictures; see its log")
        loop = asyncio.get_running_loop()
        outbox = asyncio.Queue[Chunk | MeshError | None]()
        seed = next((seed for seed in (params.seed, params.rollout_seed) if seed is not None), secrets.randbits(63))
        request = Request(params, seed, lambda news: loop.call_soon_threadsafe(outbox.put_nowait, news))
        self._inbox.put(partial(self.scheduler.waiting.append, request))
        try:
            while (news := await outbox.get()) is not None:
                if isinstance(news, MeshError):
                    raise news
                yield news
        finally:
            request.is_over = True

    async def load(self, weights: Weights) -> None:
        try:
            update = await asyncio.to_thread(self._weights.from_folder, Path(weights.folder or ""), weights.adapter)
        except Exception as error:
            raise MeshError(ErrorType.BAD_WEIGHTS, f"can't load {weights.folder}: {error}") from None
        await self._between_steps(partial(self._switch, update, weights.version))

    async def copy(self, weights: Weights, shared: SharedTensors) -> None:
        def open_and_switch() -> None:
            try:
                update = self._weights.from_tensors(open_shared(shared), weights.adapter)
            except (Unreachable, ValueError) as error:
                # Another release of transformers may give the same weights other names, and files would still fit.
                raise MeshError(ErrorType.WEIGHTS_NOT_FOUND, f"can't use the shared memory: {error}") from None
            self._switch(update, weights.version)

        await self._between_steps(open_and_switch)

    async def sleep(self) -> None:
        """The weights stay, because the CUDA graphs point at them."""

        def fall_asleep() -> None:
            self.scheduler.interrupt(free=True)
            self._asleep_since = self._asleep_since or time.monotonic()

        await self._between_steps(fall_asleep)

    async def _between_steps(self, work: Callable[[], None]) -> None:
        done = Future[None]()

        def run() -> None:
            if done.set_running_or_notify_cancel():
                try:
                    work()
                except Exception as error:
                    done.set_exception(error)
                else:
                    done.set_result(None)

        self._inbox.put(run)
        await asyncio.wrap_future(done)

    def _switch(self, update: Update, version: int) -> None:
        scheduler = self.scheduler
        try:
            scheduler.interrupt(free=False)
            has_new_layers = self._weights.apply(update)
            if update.weights and self._packed:
                self._packed.refresh()
            if has_new_layers and isinstance(scheduler.runner, PagedRunner):
                fast_paths.try_compiling_and_graphs(scheduler.runner, self._compiles)
        except Exception as error:
            logger.exception("a weight update broke off")
            self.missing = weights_missing(f"a weight update broke off: {error}")
            raise MeshError(ErrorType.ENGINE_ERROR, self.missing.message) from None
        scheduler.version = version
        self.missing = None
        if self._asleep_since:
            for request in scheduler.waiting:
                request.deadline += time.monotonic() - self._asleep_since
            self._asleep_since = None

    def _serve(self, model: PreTrainedModel, end_tokens: frozenset[int], ready: Future[None]) -> None:
        with torch.inference_mode():
            try:
                self.scheduler = scheduler = self._make_scheduler(model, end_tokens)
            except Exception as error:
                ready.set_exception(error)
                return
            ready.set_result(None)
            while True:
                self._take_orders()
                if problem := self._reason_to_refuse():
                    while scheduler.waiting:
                        scheduler.waiting.popleft().end(problem)
                elif not self._asleep_since:
                    scheduler.advance()

    def _take_orders(self) -> None:
        """All that have come. With nothing else to do it waits for one, and asleep for a second at most."""
        with contextlib.suppress(queue.Empty):
            if self._asleep_since or not self.scheduler.has_work:
                self._inbox.get(timeout=1 if self._asleep_since else None)()
            while True:
                self._inbox.get_nowait()()

    def _reason_to_refuse(self) -> MeshError | None:
        if self._asleep_since and time.monotonic() - self._asleep_since > self._options.timeout:
            return weights_missing("the model has released its memory to a trainer, and waits for the next weights")
        return self.missing

    def _make_scheduler(self, model: PreTrainedModel, end_tokens: frozenset[int]) -> Scheduler:
        options = self._options
        device = model.device
        if self._on_gpu:
            torch.cuda.set_device(device)
        rows = options.max_rows or (_GPU_ROWS if self._on_gpu else _CPU_ROWS)
        if paged := fast_paths.paged_runner(model, rows, options.max_cache_tokens):
            paged.sight = self._sight
            if self._on_gpu:
                fast_paths.try_kernel(paged)
            fast_paths.try_compiling_and_graphs(paged, self._compiles)
        self._packed = None if self._compiles else fast_paths.try_packing(model)
        vocabulary = model.get_output_embeddings().weight.shape[0]
        sampler = Sampler(vocabulary, device)
        if self._compiles:
            fast_paths.try_compiled_sampler(sampler, vocabulary, device, model.dtype)
        limits = Limits(rows, _GPU_CHUNK if self._on_gpu else _CPU_CHUNK, options.timeout)
        runner = paged or SeparateRunner(model, options.max_cache_tokens)
        return Scheduler(runner, sampler, end_tokens, limits, device, looks_ahead=self._on_gpu and paged is not None)
