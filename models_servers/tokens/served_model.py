"""A model server that launches its engines, or attaches to running ones."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import TYPE_CHECKING, ClassVar

from pydantic import SecretStr

from models_servers.tokens.engine_key import engine_key, without_key
from models_servers.tokens.engine_orders import WeightOrders
from models_servers.tokens.engine_process import EngineProcess, device_slices
from models_servers.tokens.model import TokenModel
from models_servers.tokens.served import ServedEngine
from models_servers.tokens.served_config import ServedConfig
from models_servers.tokens.served_lora import AdapterShape
from models_servers.tokens.served_pictures import PictureFolder
from models_servers.tokens.served_survey import Launch
from models_servers.tokens.standalone.rollmesh_engine_key import KEY_VARIABLE

if TYPE_CHECKING:
    from ng_core.modeling.language_model import Description


class ServedModel(TokenModel):
    engine_type: ClassVar[type[ServedEngine]]
    config: ServedConfig

    @asynccontextmanager
    async def start_engine(self, model: "Description") -> AsyncIterator[ServedEngine]:
        config = self.config
        adapter = await asyncio.to_thread(self._adapter_to_serve)
        key = engine_key(config) if config.launch else config.api_key
        processes = self._processes(key) if config.launch and key else []
        urls = [process.url for process in processes] or [url.removesuffix("/v1") for url in config.base_url]
        async with AsyncExitStack() as stack:
            upstream = config.upstream(self, urls, key, {}, launched=config.launch)
            await stack.enter_async_context(aclosing(upstream))
            engine = self.engine_type(upstream, config, model.end_tokens, adapter)
            if self.picture_processor:
                engine.pictures = PictureFolder(engine.name, self.picture_processor, model.tokenizer)
            visible = await asyncio.gather(*map(self._gpus_seen_by, processes))
            grammar_flags = await asyncio.to_thread(self.grammar_flags) if processes else []
            for endpoint, process, gpus in zip(upstream.endpoints, processes, visible, strict=False):
                arguments, defaults = engine.command(config, process.port, on_gpu=bool(gpus), adapter=adapter)
                arguments = engine.locked(without_key(arguments + grammar_flags))
                orders = WeightOrders(self.context.state_dir.absolute() / f"orders_{process.port}")
                engine.launches[endpoint] = Launch(process, arguments, gpus, orders)
                await stack.enter_async_context(process.running(arguments, defaults | orders.environment, endpoint))
            await asyncio.gather(*(process.started() for process in processes))
            await engine.connect()
            launched = {endpoint: launch.process for endpoint, launch in engine.launches.items()}
            await stack.enter_async_context(engine.watch.running(launched))
            yield engine

    def grammar_flags(self) -> list[str]:
        """What a launched engine needs in order to take our grammars."""
        return []

    async def _gpus_seen_by(self, process: EngineProcess) -> list[str]:
        return [] if self.config.is_kept_off_gpus else await process.visible_gpus()

    def _processes(self, key: SecretStr) -> list[EngineProcess]:
        config = self.config
        visible = (os.environ | config.engine_env).get("CUDA_VISIBLE_DEVICES")
        environment = config.engine_env | {KEY_VARIABLE: key.get_secret_value()}
        return [
            EngineProcess(self.engine_type.name, config.engine_python, environment | devices)
            for devices in device_slices(visible, config.engines, config.tp_size)
        ]

    def _adapter_to_serve(self) -> AdapterShape | None:
        """The trainer's, if this kind of engine can apply it to this model."""
        config = self.config
        # A vision model's layers have other names in its files than in its adapter.
        if not config.lora or self.picture_processor:
            return None
        from ng_core.modeling.published_shapes import weight_shapes

        adapter = AdapterShape.of_training(config.lora, weight_shapes(config.model_source()))
        return adapter if adapter and self.engine_type.can_apply(adapter) else None
