"""An environment of Prime Intellect's verifiers, played whole by that library."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from agent_servers.catalogue import CatalogueAgent, rows_of
from agent_servers.verifiers_agent.config import VerifiersConfig
from ng_core.jsontext import Json


class VerifiersAgent(CatalogueAgent):
    config: VerifiersConfig

    @classmethod
    def generate_tasks(cls, config: VerifiersConfig, split: str) -> Iterator[Json]:
        from agent_servers.verifiers_agent.environment import load

        return rows_of(load(config).tasks.entries, config, split)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        from agent_servers.verifiers_agent.environment import load

        self._environment = load(self.config)
        async with super().lifespan(), self._environment.serving():
            yield

    async def play(self, key: str, row: Json, policy_url: str, other_urls: dict[str, str]) -> Json:
        return await self._environment.play(key, policy_url, other_urls)
