"""ManiSkill: manipulation from states or cameras, simulated as a batch where there is a GPU."""

from collections.abc import Iterator

from ng_core.jsontext import Json
from ng_core.protocol.errors import bad_request
from resources_servers.maniskill.config import ManiSkillConfig
from resources_servers.simulation.batch import Pool, Reset
from resources_servers.simulation.graphics import has_gpu
from resources_servers.simulation.server import SimulatorServer

# More than any rollout has environments, and so few that all validation seeds lie below the trainer's.
_SEEDS_PER_ROW = 1_000_000


class ManiSkill(SimulatorServer):
    config: ManiSkillConfig

    @classmethod
    def generate_tasks(cls, config: ManiSkillConfig, split: str) -> Iterator[Json]:
        """One row is enough to train on, because the trainer draws each group's seed."""
        row = {"task": config.env_id}
        if split == "validation":
            yield from (row | {"seed": index * _SEEDS_PER_ROW} for index in range(config.validation_rows))
        else:
            yield row

    def simulator_name(self) -> str:
        return self.config.env_id

    def make_pool(self) -> Pool:
        from resources_servers.simulation.in_processes import ProcessPool

        on_gpu = has_gpu() if self.config.device == "auto" else self.config.device == "cuda"
        config = self.config.model_copy(update={"device": "cuda" if on_gpu else "cpu"})
        # Its physics on a CPU takes one environment in a process.
        size = config.max_envs if on_gpu else 1
        return ProcessPool("resources_servers.maniskill.simulator:ManiSkillBatch", config, size)

    def checked(self, request: Reset) -> Reset:
        if "env_idx" in (request.options or {}):
            raise bad_request("reset_options: leave out env_idx, because a rollout begins in all its environments")
        return request
