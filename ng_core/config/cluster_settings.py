"""The `cluster` block: machines, groups of them, and who is placed where. It is written as RLinf writes it."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ng_core.config.schema import Count, Host, Section, Whole
from ng_core.jsontext import Json

AUTO = "auto"
# Both groups have every node. The ranks of the first are its GPUs, and those of the second are the nodes themselves.
WHOLE_CLUSTER = "cluster"
EVERY_NODE = "node"
# Set before `ray start`, it gives a machine its number among the nodes of groups.
NODE_RANK_VARIABLE = "RLINF_NODE_RANK"


def _text(value: Any) -> Any:
    """YAML reads `4090` and `0` as numbers, and `[0, 1]` as a list."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, int | float) else value


def _variables(entries: list[dict[str, str]]) -> list[dict[str, str]]:
    names = [name for entry in entries for name in entry]
    for name in names:
        if name == "CUDA_VISIBLE_DEVICES":
            raise ValueError("the placement sets CUDA_VISIBLE_DEVICES; to hide GPUs from it, set that on the node")
        if not name.isidentifier():
            raise ValueError("write each entry as `- NAME: value`")
        if names.count(name) > 1:
            raise ValueError(f"{name} is set twice")
    return entries


Text = Annotated[str, BeforeValidator(_text)]
GpuCount = Annotated[Whole, Field(le=64)]


class NodeEnvironment(Section):
    node_ranks: Text = Field(description="The nodes of the group that it is for, by their numbers in the cluster.")
    env_vars: Annotated[list[dict[str, Text]], AfterValidator(_variables)] = Field(
        default_factory=list,
        description="Variables for the servers, each as `- NAME: value`. They win over the node's own, and a search "
        "path such as `PYTHONPATH` goes before the node's.",
    )
    python_interpreter_path: str | None = Field(
        default=None,
        description="The interpreter of servers that set no `python`. It must have Rollmesh installed.",
    )

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for entry in self.env_vars for name, value in entry.items()}


class NodeGroup(Section):
    label: Annotated[str, Field(pattern=r"^[^,]+$"), BeforeValidator(_text)] = Field(
        description="The name that a placement's `node_group` uses."
    )
    node_ranks: Text = Field(
        description="Its nodes, as in `0-3,6` or `all`. A machine's number is its `RLINF_NODE_RANK`."
    )
    n_gpus_per_node: GpuCount | None = Field(
        default=None, description="The GPUs of each of these nodes. Unset, it is `cluster.n_gpus_per_node`."
    )
    ignore_hardware: bool = Field(
        default=False, description="Makes this group's ranks mean nodes, so that what is placed on it sees no GPU."
    )
    env_configs: list[NodeEnvironment] = Field(
        default_factory=list, description="Variables and interpreters for the servers that are placed on this group."
    )

    @model_validator(mode="before")
    @classmethod
    def _without_other_hardware(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if hardware := value.get("hardware"):
            kind = hardware.get("type", "hardware") if isinstance(hardware, dict) else "hardware"
            raise ValueError(f"`hardware` asks for {str(kind)[:40]}, but Rollmesh places only on GPUs and nodes")
        return {name: member for name, member in value.items() if member is not None}

    @model_validator(mode="after")
    def _not_reserved(self) -> "NodeGroup":
        if self.label in (WHOLE_CLUSTER, EVERY_NODE):
            raise ValueError(f"the label '{self.label}' is reserved for a group that every cluster has")
        return self


class Placement(Section):
    placement: Text = Field(
        description="The ranks, or `auto`. Without a `node_group`, write them in the block's place."
    )
    node_group: Text = Field(
        default=WHOLE_CLUSTER,
        description="The group whose GPUs the ranks count through, or several in order. With `node`, ranks are nodes.",
    )

    @model_validator(mode="before")
    @classmethod
    def _from_ranks_alone(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"placement": value}

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(label.strip() for label in self.node_group.split(","))

    def shortest_form(self) -> Json | str:
        return self.placement if self.node_group == WHOLE_CLUSTER else self.model_dump()


def _placements(value: Any) -> Any:
    if value == AUTO:
        return {"actor,rollout": AUTO}
    if not isinstance(value, dict):
        raise ValueError("must be `auto`, or map servers to ranks as in `trainer,policy_model: 0-3`")
    return {name: ranks for name, ranks in value.items() if ranks is not None}


class ClusterSettings(Section):
    n_nodes: Annotated[Count, Field(le=1024)] = Field(
        default=1,
        description="How many machines a placement counts its ranks through. Only Ray reaches those after the first. "
        "`num_nodes` means the same.",
    )
    n_gpus_per_node: GpuCount | None = Field(
        default=None,
        description="The GPUs of each node; with 0, ranks mean nodes. Unset, it is as many as this machine shows.",
    )
    component_placement: Annotated[dict[str, Placement], BeforeValidator(_placements)] = Field(
        default_factory=dict,
        description="Servers or roles with their ranks, as in `trainer,policy_model: 0-3`, or `auto` to have GPUs "
        "follow the load of a trainer and its policy. Once there is a placement, a server that it leaves out sees no "
        "GPU.",
    )
    node_groups: list[NodeGroup] = Field(
        default_factory=list, description="Named sets of nodes, for machines that differ. A placement chooses by name."
    )
    ray_address: Host | None = Field(
        default=None,
        description="`HOST:PORT` of Ray's head, `auto` or `local`. Unset, it is `RAY_ADDRESS`, else the cluster that "
        "your `ray start` joined on this machine, else one that is started for the command.",
    )

    @model_validator(mode="before")
    @classmethod
    def _with_rlinfs_name(cls, value: Any) -> Any:
        if not (isinstance(value, dict) and "num_nodes" in value):
            return value
        fields = dict(value)
        count = fields.pop("num_nodes")
        if fields.setdefault("n_nodes", count) != count:
            raise ValueError("num_nodes and n_nodes mean the same, but differ; set only one")
        return fields
