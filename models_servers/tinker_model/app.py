"""A model that Tinker samples from, or another service with its API."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from models_servers.tinker_model.config import TinkerConfig
from models_servers.tokens.engine import Engine
from models_servers.tokens.model import TokenModel
from ng_core.interop.tinker.saved import RECORD, SavedWeights
from ng_core.protocol.errors import MeshError, UsageError

if TYPE_CHECKING:
    from ng_core.modeling.language_model import Description


class TinkerModel(TokenModel):
    config: TinkerConfig

    @asynccontextmanager
    async def start_engine(self, model: "Description") -> AsyncIterator[Engine]:
        from models_servers.tinker_model.engine import TinkerEngine
        from ng_core.interop.tinker.service import Service

        config = self.config
        path = _path_in(config.weights) if isinstance(config.weights, Path) else config.weights
        service = await asyncio.to_thread(Service, config.base_url, config.api_key, config.model_name, config.timeout)
        if service.model.sampleable is False:
            raise UsageError(f"Tinker at {config.base_url} does not sample from '{config.model_name}'")
        async with aclosing(TinkerEngine(service, model, config)) as engine:
            try:
                await engine.switch_to(path, version=0)
            except MeshError as error:
                raise UsageError(f"can't sample from {path or config.model_name}: {error.message}") from None
            yield engine


def _path_in(folder: Path) -> str:
    if not (folder / RECORD).is_file():
        raise UsageError(
            f"weights: {folder} has no {RECORD}, so it is not the final/ or a checkpoint of a run on Tinker"
        )
    return SavedWeights.read(folder / RECORD).sampler_weights
