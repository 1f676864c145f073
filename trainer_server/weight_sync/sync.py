"""Keeping the policy's model server on the trainer's weights."""

import asyncio
import logging
import secrets
import shutil
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ng_core.client.retry import backoff
from ng_core.jsontext import Json
from ng_core.modeling.weights import push_weights
from ng_core.protocol.errors import MeshError, UsageError
from trainer_server.config import TrainerConfig
from trainer_server.weight_sync.broadcast import Broadcaster

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
_WATCH_SECONDS = 2


class WeightSync:
    """A version is the number of steps that the weights have had."""

    def __init__(self, mesh: "Mesh", config: TrainerConfig, root: Path) -> None:
        self._mesh, self._config, self._root = mesh, config, root.resolve()
        self._key, self._method = config.model_server.name, config.weight_sync
        self._one_at_a_time = asyncio.Lock()
        self.version, self._folder = 0, self._root
        # NCCL refuses two members on one GPU, and needs one for the sender.
        through_the_host = config.collocated or config.device == "cpu"
        self._broadcaster = Broadcaster(mesh, self._key, through_the_host=through_the_host)
        self._watcher: asyncio.Task[None] | None = None
        self._released = False

    async def policy(self, replica: int = 0) -> Json:
        """Its `version`, and the `model_name` and `revision` that it started from."""
        try:
            return await self._retrying(lambda: self._mesh.call_json(self._key, "/weights", replica=replica))
        except MeshError as error:
            if error.status == 404:
                message = f"'{self._key}' gives no token ids and takes no weights, so it can't be trained"
                raise UsageError(message) from None
            raise

    async def publish(self, version: int, export: Callable[[Path], Awaitable[None]]) -> None:
        # A new name each time: a restarted model server reads the last folder again, so that one can't change.
        await export(folder := self._root / f"{version}_{secrets.token_hex(4)}")
        async with self._one_at_a_time:
            await self._push(folder, version)
            self.version, self._folder = version, folder
        if (self._method == "broadcast" or self._config.feedback) and not self._watcher:
            self._watcher = asyncio.create_task(self._watch())
        for old in set(self._root.iterdir()) - {folder}:
            await asyncio.to_thread(shutil.rmtree, old, ignore_errors=True)

    async def repair(self) -> None:
        """Push again if a replica has another version, or none."""
        async with self._one_at_a_time:
            reports = [await self.policy(replica) for replica in self._replicas]
            if not self._released and any(r["version"] != self.version or r.get("missing") for r in reports):
                logger.warning("%s has lost version %d; pushing it again", self._key, self.version)
                await self._push(self._folder, self.version)

    async def release(self) -> None:
        """Have the sampler free its devices until the next push."""
        async with self._one_at_a_time:
            self._released = True
            for replica in self._replicas:
                await self._retrying(partial(self._mesh.call, self._key, "/weights/release", b"{}", replica=replica))

    async def push_again(self) -> None:
        async with self._one_at_a_time:
            await self._push(self._folder, self.version)

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        self._broadcaster.close()

    @property
    def _replicas(self) -> range:
        return range(len(self._mesh.book[self._key]))

    async def _watch(self) -> None:
        """For where no rollout shows that weights were lost: with feedback there are none, and an engine that restarts
        has no folder to read a broadcast from, so it holds up those that go to it.
        """
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                await self.repair()
            except MeshError as error:
                logger.warning("%s", error)

    async def _push(self, folder: Path, version: int) -> None:
        as_files = partial(push_weights, self._mesh, self._key, shared=self._method != "http")
        push = self._broadcaster.push if self._method == "broadcast" else as_files
        try:
            await self._retrying(partial(push, folder, version))
            self._released = False
        except MeshError as error:
            if not (self._method == "auto" and error.type == "weights_not_found"):
                raise
            logger.info("%s can't read the run's folder, so weights go to it over HTTP", self._key)
            self._method = "http"
            await self._push(folder, version)

    async def _retrying(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Each call can be repeated safely, so a model server that dies during one is waited for."""
        for attempt in range(1, self._config.max_attempts):
            try:
                return await call()
            except MeshError as error:
                if not error.retryable:
                    raise
            await asyncio.sleep(backoff(attempt))
        return await call()
