"""Which server gets which devices, from placements in RLinf's syntax. No I/O."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ng_core.config.cluster_settings import AUTO, WHOLE_CLUSTER, Placement
from ng_core.config.devices import Cluster, Device, Impossible, Processes, parse
from ng_core.config.fitting import Component, Placed, fit
from ng_core.config.splits import Layout, Split, Times, first_layout, layouts_of
from ng_core.protocol.errors import did_you_mean

_MODES = {
    "collocated": "the sampler and the trainer take turns on the same GPUs",
    "hybrid": "the sampler and the trainer share some GPUs, so they take turns",
    "disaggregated": "the sampler and the trainer have GPUs of their own, and overlap if max_staleness is above 0",
}


@dataclass(frozen=True)
class Auto:
    """The keys of the two servers that `auto` places, their present split, and all that they could have."""

    trainer: str
    sampler: str
    split: Split
    layouts: list[Layout]


@dataclass(frozen=True)
class Plan:
    cluster: Cluster
    servers: dict[str, Placed]
    mode: str | None
    # Of the servers that are placed on node groups.
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    auto: Auto | None = None

    def with_split(self, split: Split) -> "Plan":
        assert self.auto
        layout = next(layout for layout in self.auto.layouts if layout.split == split)
        servers = self.servers | {self.auto.trainer: layout.trainer, self.auto.sampler: layout.sampler}
        return replace(self, servers=servers, auto=replace(self.auto, split=split))

    def lines(self) -> Iterator[str]:
        mode = f" is {self.mode}: {_MODES[self.mode]}" if self.mode else ""
        yield f"Placement on {self.cluster}{mode}"
        for key, placed in self.servers.items():
            where = map(str, dict.fromkeys(placed.slots))
            shown = {name: str(value).lower() for name, value in placed.fields.items()}
            if placed.engines:
                shown["engines"] = "+".join(map(str, placed.engines))
                del shown["replicas"]
            yield f"  {key}: {', '.join(where)} ({', '.join(f'{name} {value}' for name, value in shown.items())})"


def make_plan(
    placements: Mapping[str, Placement],
    cluster: Cluster,
    components: Mapping[str, Component],
    roles: Mapping[str, list[str]],
    times: Times | None = None,
    earlier: Split | None = None,
) -> Plan:
    """`placements` is by server key or role, and `roles` has the keys that each role stands for.

    The last two say where `auto` starts.
    """
    processes, names = _processes_of(placements, cluster, components, roles)
    labels = {key: placements[name].labels for key, name in names.items()}
    servers = {}
    for key in processes:
        with _blaming(names[key]):
            servers[key] = fit(components[key], processes[key])
    plan = Plan(cluster, servers, None, {key: own for key, own in labels.items() if own != (WHOLE_CLUSTER,)})

    trainer = next(iter(roles["actor"]), "")
    sampler = next(iter(roles["rollout"]), "")
    if automatic := [key for key in names if key not in processes]:
        with _blaming(names[automatic[0]]):
            if set(automatic) != {trainer, sampler}:
                raise Impossible("auto splits GPUs between a trainer and its policy; give it to both, and to no other")
            if labels[trainer] != labels[sampler]:
                raise Impossible("auto splits the GPUs of one node_group, so give both servers the same")
            free = _free_gpus(cluster, labels[trainer], processes)
            layouts = layouts_of(free, components[trainer], components[sampler])
        split = first_layout(layouts, earlier, times).split
        return replace(plan, mode="disaggregated", auto=Auto(trainer, sampler, split, layouts)).with_split(split)

    if not all(key in processes and processes[key].has_gpus for key in (trainer, sampler)):
        return plan
    mode = _mode(set(processes[trainer].used), set(processes[sampler].used))
    servers[trainer].fields["collocated"] = components[trainer].given.get("collocated", mode != "disaggregated")
    return replace(plan, mode=mode)


def _processes_of(
    placements: Mapping[str, Placement],
    cluster: Cluster,
    components: Mapping[str, Component],
    roles: Mapping[str, list[str]],
) -> tuple[dict[str, Processes], dict[str, str]]:
    """Return the processes of each server that is not left to `auto`, and the name under which each is placed."""
    processes: dict[str, Processes] = {}
    names: dict[str, str] = {}
    # Later names win: `env` over `reward`, and a server's own key over any role.
    for name in sorted(placements, key=lambda name: (name in components, name != "reward")):
        entry = placements[name]
        with _blaming(name):
            if name not in components and name not in roles:
                raise Impossible(f"there is no server or role '{name}'{did_you_mean(name, [*components, *roles])}")
            parsed = None if entry.placement == AUTO else parse(entry.placement, cluster, entry.labels)
            for key in [name] if name in components else roles[name]:
                before = processes.pop(key, None)
                is_other_role = {name, names.get(key)} == {"actor", "inference"} and name not in components
                if parsed:
                    processes[key] = _joined(before, parsed) if before and is_other_role else parsed
                names[key] = name
    return processes, names


def _joined(first: Processes, second: Processes) -> Processes:
    """The trainer computes its own log-probs, so it takes the devices of both of its roles."""
    if first.has_gpus != second.has_gpus:
        raise Impossible("the trainer is both actor and inference, so place both on GPUs or both on nodes")
    return first if first == second else Processes.one_each(sorted({*first.used, *second.used}))


def _free_gpus(cluster: Cluster, labels: tuple[str, ...], others: Mapping[str, Processes]) -> list[Device]:
    gpus = {device for device in cluster.devices(labels) if device.gpu is not None}
    free = sorted(gpus.difference(*(processes.used for processes in others.values())))
    if len(free) < 2:
        raise Impossible(f"auto needs two GPUs that no other server has, on {cluster}; to share, write `all`")
    return free


def _mode(trainer_gpus: set[Device], sampler_gpus: set[Device]) -> str:
    if trainer_gpus == sampler_gpus:
        return "collocated"
    return "hybrid" if trainer_gpus & sampler_gpus else "disaggregated"


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Impossible as error:
        error.name = name
        raise
