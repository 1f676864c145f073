"""The trainer's fields that spread it over several processes."""

from typing import Annotated

from pydantic import Field

from ng_core.config.schema import Count, Operational, Section


class RanksConfig(Section):
    ranks: Annotated[Count, Operational] = Field(
        default=1,
        description="Processes on each node, one for each of its first GPUs. With more than one in all, FSDP2 or "
        "Megatron shards the model. A `cluster` placement fills it in.",
    )
    nodes: Annotated[Count, Operational] = Field(
        default=1,
        description="Machines that train, the trainer's own included. Each further one runs "
        "`python -m trainer_server.node`, unless Ray starts it. A `cluster` placement fills it in.",
    )
