"""The fields that every simulator has."""

from typing import Annotated

from pydantic import Field

from ng_core.config.capabilities import Capability
from ng_core.config.schema import Count, Operational, Positive, ServerConfig

MAX_ENVS = "Environments that rollouts hold at once, in each replica. Further rollouts wait."
SESSION_LEASE = "Seconds without a step, after which a rollout's environments may be taken back."


class SimulatorConfig(ServerConfig):
    """These defaults suit environments that take a gigabyte each, and a policy that takes seconds."""

    max_envs: Annotated[Count, Operational] = Field(default=16, description=MAX_ENVS)
    session_lease: Annotated[Positive, Operational] = Field(default=300, description=SESSION_LEASE)
    process_timeout: Annotated[Positive, Operational] = Field(
        default=600,
        description="Seconds that an environment's process may take for a reset or a chunk of actions. It is then "
        "killed, and its rollout fails.",
    )

    def declared_capabilities(self) -> set[Capability]:
        return {Capability.SIMULATES}
