"""Keeping the policy's model server on the trainer's weights."""

import asyncio
import itertools
import logging
import secrets
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ng_core.errors import MeshError, UsageError
from ng_core.jsontext import Json
from ng_core.policies.weights import push_weights
from ng_core.retry import backoff
from trainer_server.config import TrainerConfig

if TYPE_CHECKING:
    from ng_core.mesh import Mesh

logger = logging.getLogger(__name__)


class WeightSync:
    """A version is the number of steps that the weights have had."""

    def __init__(self, mesh: "Mesh", config: TrainerConfig, root: Path) -> None:
        self._mesh, self._config, self._root = mesh, config, root.resolve()
        self._key, self._method = config.model_server.name, config.weight_sync
        self._one_at_a_time = asyncio.Lock()
        self.version, self._folder = 0, self._root

    async def policy(self, replica: int = 0) -> Json:
        """Its `version`, and the `model_name` and `revision` that it started from."""
        try:
            return await self._retrying(lambda: self._mesh.call_json(self._key, "/weights", replica=replica))  # type: ignore[return-value]
        except MeshError as error:
            if error.status == 404:
                raise UsageError(
                    f"'{self._key}' gives no token ids and takes no weights, so it can't be trained"
                ) from None
            raise

    async def publish(self, version: int, export: Callable[[Path], Awaitable[None]]) -> None:
        # A new name each time: a restarted model server reads the last folder again, so that one can't change.
        await export(folder := self._root / f"{version}_{secrets.token_hex(4)}")
        async with self._one_at_a_time:
            await self._push(folder, version)
            self.version, self._folder = version, folder
        for old in set(self._root.iterdir()) - {folder}:
            await asyncio.to_thread(shutil.rmtree, old, ignore_errors=True)

    async def repair(self) -> None:
        """Push again if a replica has another version."""
        async with self._one_at_a_time:
            versions = {(await self.policy(replica))["version"] for replica in range(len(self._mesh.book[self._key]))}
            if versions != {self.version}:
                logger.warning("%s has lost version %d; pushing it again", self._key, self.version)
                await self._push(self._folder, self.version)

    async def _push(self, folder: Path, version: int) -> None:
        try:
            shared = self._method != "http"
            await self._retrying(lambda: push_weights(self._mesh, self._key, folder, version, shared=shared))
        except MeshError as error:
            if not (self._method == "auto" and error.type == "weights_not_found"):
                raise
            logger.info("%s can't read the run's folder, so weights go to it over HTTP", self._key)
            self._method = "http"
            await self._push(folder, version)

    async def _retrying(self, call: Callable[[], Awaitable[object]]) -> object:
        """Both calls can be repeated safely, so a model server that dies during one is waited for."""
        for attempt in itertools.count(1):
            try:
                return await call()
            except MeshError as error:
                if not error.retryable or attempt == self._config.max_attempts:
                    raise
            await asyncio.sleep(backoff(attempt))
        raise AssertionError("unreachable")
