"""A task of the UK AI Security Institute's Inspect, run by that library one sample at a time."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from agent_servers.catalogue import CatalogueAgent, rows_of
from agent_servers.inspect_agent.config import InspectConfig
from agent_servers.inspect_agent.runner import Order, runner_for
from ng_core.jsontext import Json
from ng_core.protocol.apis.sampling import sampling_of


class InspectAgent(CatalogueAgent):
    config: InspectConfig

    @classmethod
    def generate_tasks(cls, config: InspectConfig, split: str) -> Iterator[Json]:
        return rows_of(runner_for(config).entries, config, split)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._runner = await asyncio.to_thread(runner_for, self.config)
        try:
            async with super().lifespan():
                yield
        finally:
            await asyncio.to_thread(self._runner.close)

    async def play(self, key: str, row: Json, policy_url: str, other_urls: dict[str, str]) -> Json:
        settings = list(sampling_of(row["responses_create_params"]))
        return await self._runner.play(Order(key=key, policy_url=policy_url, other_urls=other_urls, settings=settings))
