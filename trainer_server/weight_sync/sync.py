"""Keeping the policy's model server on the trainer's weights."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ng_core.client.retry import retrying
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, RunError, UsageError
from ng_core.protocol.weights import Abilities, Adapter, WeightsReport
from trainer_server.backends.base import Form
from trainer_server.backends.tinker.conflicts import sampler_problem
from trainer_server.collocation import Collocation
from trainer_server.config import TrainerConfig
from trainer_server.weight_sync.broadcast import BroadcastTransport
from trainer_server.weight_sync.folder import FolderTransport
from trainer_server.weight_sync.memory import MemoryTransport
from trainer_server.weight_sync.reference import ReferenceTransport
from trainer_server.weight_sync.source import WeightSource
from trainer_server.weight_sync.transport import Destination, Transport

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
_WATCH_SECONDS = 1


class WeightSync:
    """A version is the number of steps that the weights have had."""

    def __init__(self, mesh: "Mesh", config: TrainerConfig, root: Path) -> None:
        self._mesh = mesh
        self._config = config
        self._root = root
        self._key = config.model_server.name
        self._one_at_a_time = asyncio.Lock()
        self.version = 0
        # The one in use, and then those to turn to if the sampler can't be reached by it.
        self._transports: list[Transport] = []
        self._watcher: asyncio.Task[None] | None = None
        self._released = False
        self._is_published = False

    def choose_transport(self, source: WeightSource, sampler: Abilities, collocation: Collocation) -> None:
        config = self._config
        if sampler.tinker_model:
            self._transports = [ReferenceTransport(source, Destination(self._mesh, self._key))]
            return
        method = self._config.weight_sync
        lora = config.lora if sampler.takes_adapters else None
        destination = Destination(self._mesh, self._key, Adapter(rank=lora.rank, alpha=lora.alpha) if lora else None)
        if method == "broadcast" and lora:
            # SGLang takes only whole weights by broadcast, and an adapter is small.
            method = "http"
        if method == "broadcast":
            # NCCL refuses two members on one GPU, and needs one for the sender.
            through_the_host = collocation.takes_turns or config.device == "cpu"
            self._transports = [BroadcastTransport(source, destination, through_the_host=through_the_host)]
            return
        # A policy that serves users must find its weights after a restart, whether or not the trainer is up.
        wants_memory = method == "memory" or (method == "auto" and not config.feedback)
        if wants_memory and sampler.memory_names and sys.platform == "linux":
            form = Form(adapter=bool(lora), names=sampler.memory_names)
            places = (True, False) if collocation.shares_first_gpu else (False,)
            self._transports = [MemoryTransport(source, destination, form, on_gpu=on_gpu) for on_gpu in places]
        elif method == "memory":
            raise UsageError(f"weight_sync: '{self._key}' takes no weights from shared memory")
        if method != "memory":
            shared = {"auto": None, "folder": True, "http": False}[method]
            self._transports.append(FolderTransport(source, destination, self._root, shared=shared))

    async def policy(self, replica: int = 0) -> WeightsReport:
        """Ask the model server what weights it has."""
        try:
            reply = await self._retrying(lambda: self._mesh.call_json(self._key, "/weights", replica=replica))
        except MeshError as error:
            if error.status == 404:
                message = f"'{self._key}' gives no token ids and takes no weights, so it can't be trained"
                raise UsageError(message) from None
            raise
        report = WeightsReport.model_validate(reply)
        # No config shows this of a server that is given by `url`.
        if problem := sampler_problem(self._config, samples_on_tinker=bool(report.abilities.tinker_model)):
            raise UsageError(problem)
        return report

    async def publish(self, version: int) -> None:
        async with self._one_at_a_time:
            self._is_published = False
            while not await self._try_to_publish(version):
                self._transports.pop(0).close()
                if self._released:
                    # It has woken to find that out, and the next export needs its memory.
                    await self._release()
            self.version = version
            self._is_published = True
        if not self._watcher:
            logger.info("weights go to %s %s", self._key, self._transports[0].name)
            self._watcher = asyncio.create_task(self._watch())

    async def repair(self) -> None:
        """Push again if a replica has another version, or none."""
        async with self._one_at_a_time:
            reports = [await self.policy(replica) for replica in self._replicas]
            is_lost = any(report.version != self.version or report.missing for report in reports)
            if is_lost and self._is_published and not self._released:
                logger.warning("%s has lost version %d; pushing it again", self._key, self.version)
                await self._push(self.version)

    async def release(self) -> None:
        """Have the sampler free its devices until the next push."""
        async with self._one_at_a_time:
            await self._release()

    @property
    def can_wake_sampler(self) -> bool:
        """Whether it sleeps, and the copy that was last staged is that of a version which it has taken."""
        return self._released and self._is_published

    async def push_again(self) -> None:
        async with self._one_at_a_time:
            await self._push(self.version)

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        for transport in self._transports:
            transport.close()

    @property
    def _replicas(self) -> range:
        return range(len(self._mesh.book[self._key]))

    async def _release(self) -> None:
        self._released = True
        for replica in self._replicas:
            await self._retrying(partial(self._mesh.call, self._key, "/weights/release", b"{}", replica=replica))

    async def _try_to_publish(self, version: int) -> bool:
        """False if the next transport should be tried."""
        transport = self._transports[0]
        await transport.stage()
        try:
            await self._push(version)
        except MeshError as error:
            if error.type != ErrorType.WEIGHTS_NOT_FOUND or len(self._transports) == 1:
                raise
            logger.info("weights can't go to %s %s: %s", self._key, transport.name, error.message)
            return False
        return True

    async def _watch(self) -> None:
        """For where no rollout shows that weights were lost: with feedback there are none, and a sampler that restarts
        without a folder to read holds up those that go to it.
        """
        while self._config.feedback or not self._transports[0].is_durable:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                await self.repair()
            except (MeshError, RunError) as error:
                logger.warning("%s", error)

    async def _push(self, version: int) -> None:
        await self._retrying(partial(self._transports[0].push, version))
        self._released = False

    async def _retrying(self, call: Callable[[], Awaitable[Result]]) -> Result:
        return await retrying(call, self._config.max_attempts)
