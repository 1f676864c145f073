"""A cluster's nodes, GPUs and node groups, and RLinf's syntax for choosing among them. No I/O.

A rank is a GPU, counted through a group's nodes in order. In a group without GPUs it is a node.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ng_core.config.cluster_settings import EVERY_NODE, WHOLE_CLUSTER, NodeEnvironment, NodeGroup
from ng_core.protocol.errors import did_you_mean

_RANGE = re.compile(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?")


class Impossible(ValueError):
    """A placement that can't be served. `name` is the component at fault."""

    name = ""


class Device(NamedTuple):
    node: int
    # An index into that node's visible devices. None stands for the node itself.
    gpu: int | None


class Slot(NamedTuple):
    node: int
    # Indexes into that node's visible devices.
    gpus: tuple[int, ...]

    @classmethod
    def of(cls, devices: Sequence[Device]) -> "Slot":
        nodes = sorted({device.node for device in devices})
        if len(nodes) > 1:
            raise Impossible(f"a process must be on one node, but would be on nodes {listed(nodes)}")
        return cls(nodes[0], tuple(device.gpu for device in devices if device.gpu is not None))

    def __str__(self) -> str:
        return f"node {self.node} GPU {listed(self.gpus)}" if self.gpus else f"node {self.node}"


class Processes(NamedTuple):
    """Each process's devices, and whether the text numbered the processes."""

    devices: list[tuple[Device, ...]]
    numbered: bool = False

    @classmethod
    def one_each(cls, devices: Iterable[Device]) -> "Processes":
        return cls([(device,) for device in devices])

    @property
    def used(self) -> list[Device]:
        return sorted({device for process in self.devices for device in process})

    @property
    def has_gpus(self) -> bool:
        return self.devices[0][0].gpu is not None


class Group(NamedTuple):
    nodes: tuple[int, ...]
    ignores_gpus: bool = False


@dataclass(frozen=True)
class Cluster:
    nodes: int
    gpus_per_node: int
    # The user's own, by their labels.
    groups: dict[str, Group] = field(default_factory=dict)
    # Of the nodes whose group gives a number of its own.
    gpus_by_node: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of(cls, nodes: int, gpus_per_node: int, written: Iterable[NodeGroup]) -> "Cluster":
        groups: dict[str, Group] = {}
        gpus_by_node: dict[int, int] = {}
        for group in written:
            if group.label in groups:
                raise Impossible(f"two groups have the label '{group.label}'")
            members = _nodes_in(group.node_ranks, range(nodes), f"'{group.label}'", "the cluster (cluster.n_nodes)")
            groups[group.label] = Group(members, group.ignore_hardware)
            _environments_of(group, members)
            if (gpus := group.n_gpus_per_node) is None:
                continue
            for node in members:
                if gpus_by_node.setdefault(node, gpus) != gpus:
                    raise Impossible(
                        f"node {node} has another n_gpus_per_node in '{group.label}' than in another group"
                    )
        return cls(nodes, gpus_per_node, groups, gpus_by_node)

    def __str__(self) -> str:
        nodes = "1 node" if self.nodes == 1 else f"{self.nodes} nodes"
        counts = sorted({self.gpus_on(node) for node in range(self.nodes)})
        return f"{nodes} with {' or '.join(str(count or 'no') for count in counts)} GPUs"

    @property
    def has_gpus(self) -> bool:
        return any(map(self.gpus_on, range(self.nodes)))

    def gpus_on(self, node: int) -> int:
        return self.gpus_by_node.get(node, self.gpus_per_node)

    def devices(self, labels: Sequence[str]) -> list[Device]:
        """Return what the ranks of these groups stand for, in their order."""
        devices = [device for label in labels for device in self._devices_of(label)]
        if len({device.gpu is None for device in devices}) > 1:
            raise Impossible(f"the ranks of some of {', '.join(labels)} are GPUs, and those of others are nodes")
        if len(set(devices)) < len(devices):
            raise Impossible(f"the groups {', '.join(labels)} have a node in common")
        return devices

    def environment_on(self, node: int, labels: Sequence[str], written: Iterable[NodeGroup]) -> NodeEnvironment | None:
        """As in RLinf, a group's environments are only for what is placed on that group."""
        for group in written:
            if group.label in labels and node in (members := self.groups[group.label].nodes):
                return _environments_of(group, members).get(node)
        return None

    def _devices_of(self, label: str) -> list[Device]:
        everywhere = tuple(range(self.nodes))
        groups = self.groups | {WHOLE_CLUSTER: Group(everywhere), EVERY_NODE: Group(everywhere, ignores_gpus=True)}
        if label not in groups:
            raise Impossible(f"there is no node group '{label}'{did_you_mean(label, groups)}")
        group = groups[label]
        gpus = [Device(node, gpu) for node in group.nodes for gpu in range(self.gpus_on(node))]
        return gpus if gpus and not group.ignores_gpus else [Device(node, None) for node in group.nodes]


def parse(text: str, cluster: Cluster, labels: Sequence[str] = (WHOLE_CLUSTER,)) -> Processes:
    """Read `resources[:processes][,...]`."""
    devices = cluster.devices(labels)
    processes: list[tuple[Device, ...]] = []
    taken: set[int] = set()
    for part in text.split(","):
        resources, colon, numbering = part.partition(":")
        ranks = range(len(devices)) if resources.strip().lower() == "all" else _range(resources)
        if ranks.stop > len(devices):
            unit = "nodes" if devices[0].gpu is None else "GPUs"
            where = f"on {cluster}" if list(labels) == [WHOLE_CLUSTER] else f"in the node group {','.join(labels)}"
            raise Impossible(
                f"there is no rank {ranks[-1]}: {where} the ranks are {unit} {listed(range(len(devices)))} "
                "(cluster.n_nodes, cluster.n_gpus_per_node)"
            )
        if repeated := taken.intersection(ranks):
            raise Impossible(f"rank {min(repeated)} is listed twice")
        taken.update(ranks)
        if colon and _range(numbering).start != len(processes):
            raise Impossible(f"processes are numbered in order from 0, so '{part}' must start at {len(processes)}")
        processes += share(devices[ranks.start : ranks.stop], len(_range(numbering) if colon else ranks))
    return Processes(processes, ":" in text)


def share(devices: Sequence[Device], processes: int) -> list[tuple[Device, ...]]:
    if len(devices) % processes and processes % len(devices):
        raise Impossible(f"{len(devices)} ranks can't be shared evenly among {processes} processes")
    each = max(1, len(devices) // processes)
    starts = (process * len(devices) // processes for process in range(processes))
    return [tuple(devices[start : start + each]) for start in starts]


def by_node(devices: Iterable[Device]) -> dict[int, list[Device]]:
    grouped: dict[int, list[Device]] = {}
    for device in devices:
        grouped.setdefault(device.node, []).append(device)
    return grouped


def listed(numbers: Sequence[int]) -> str:
    in_a_row = len(numbers) > 1 and list(numbers) == list(range(numbers[0], numbers[-1] + 1))
    return f"{numbers[0]}-{numbers[-1]}" if in_a_row else ",".join(map(str, numbers))


def _range(text: str) -> range:
    match = _RANGE.fullmatch(text)
    if not match or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise Impossible(f"can't read '{text}'; write ranks as in 0, 0-3, 0-1,4-5, 0-1:0-5 or all")
    return numbers


def _nodes_in(text: str, available: Sequence[int], owner: str, whole: str) -> tuple[int, ...]:
    if text.strip().lower() == "all":
        return tuple(available)
    nodes = {node for part in text.split(",") for node in _range(part)}
    if missing := nodes.difference(available):
        raise Impossible(f"{owner} names node {min(missing)}, but {whole} has only {listed(available)}")
    return tuple(sorted(nodes))


def _environments_of(group: NodeGroup, members: Sequence[int]) -> dict[int, NodeEnvironment]:
    environments: dict[int, NodeEnvironment] = {}
    for environment in group.env_configs:
        for node in _nodes_in(
            environment.node_ranks, members, f"an entry of '{group.label}'.env_configs", "that group"
        ):
            if node in environments:
                raise Impossible(f"node {node} is in two entries of '{group.label}'.env_configs")
            environments[node] = environment
    return environments
