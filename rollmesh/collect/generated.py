"""A collection whose tasks its agent or environment generates. They are saved beside its output, as any dataset."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ng_core.client.directory import ServerInstance
from ng_core.client.own_tasks import SPLITS, fetch_tasks, generators_for
from ng_core.config.load import MeshConfig
from ng_core.protocol.errors import UsageError
from rollmesh.collect.plan import choose_agent, datasets_of

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh


@dataclass(frozen=True)
class Generation:
    agent: str
    # The servers to ask, in order.
    generators: list[str]
    split: str

    @classmethod
    def needed_by(cls, config: MeshConfig, instances: list[ServerInstance]) -> Self | None:
        """Generated tasks come after the agent's validation and benchmark datasets, and before its examples."""
        settings = config.settings
        if settings.input_jsonl_fpath:
            return None
        servers = {instance.process_name: instance for instance in instances}
        agent, router = choose_agent(settings.agent_name, servers)
        if router:
            return None
        kinds = {entry.get("type", "example") for entry in datasets_of(agent, servers)}
        generators = generators_for(agent, servers, or_unknown="example" not in kinds)
        if kinds & {"validation", "benchmark"} or not generators:
            return None
        split = settings.dataset_split or "validation"
        if split not in SPLITS:
            raise UsageError(f"dataset_split: generated tasks have the splits {' and '.join(SPLITS)}, not '{split}'")
        return cls(agent, generators, split)

    async def config_with_tasks(self, config: MeshConfig, mesh: "Mesh", folder: Path) -> MeshConfig:
        file = await fetch_tasks(mesh, self.generators, self.split, folder, config.settings.limit)
        if file is None:
            return config
        settings = config.settings.model_copy(update={"input_jsonl_fpath": str(file), "dataset_split": None})
        # The split is no setting for reading that file again.
        public = {name: value for name, value in config.public.items() if name != "dataset_split"}
        return dataclasses.replace(config, settings=settings, public=public)
