"""The processes that a server runs on the devices that it is given, and its fields that say so. No I/O."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ng_core.config.devices import Impossible, Processes, Slot, by_node, share
from ng_core.jsontext import Json


@dataclass(frozen=True)
class Component:
    """A server, as placement sees it."""

    # What its processes are: the trainer's ranks, the engines that a sampler launches, or plain replicas.
    counts: Literal["ranks", "engines", "replicas"] = "replicas"
    # The fields that the user has set.
    given: Json = field(default_factory=dict)
    runs_elsewhere: bool = False
    # Of a trainer: `auto` gives it a multiple of this many ranks.
    rank_multiple: int = 1


class Placed(NamedTuple):
    # One for each replica. The trainer has one for each of its nodes.
    slots: list[Slot]
    # The server's fields that follow from them.
    fields: Json
    # Of a sampler: how many engines each replica launches. Its field `engines` is the most of these.
    engines: tuple[int, ...] = ()


def fit(component: Component, processes: Processes) -> Placed:
    """A field that the user has set stays, and is refused if it does not fit."""
    if component.runs_elsewhere:
        raise Impossible("it runs elsewhere (url or base_url), so it can't be placed")
    given = component.given
    if component.counts == "ranks":
        placed = _fit_trainer(processes)
    elif component.counts == "engines":
        placed = _fit_engines(given, processes)
    else:
        placed = _fit_replicas(given, processes)
    for name in sorted(placed.fields.keys() & given.keys()):
        value = placed.fields[name]
        # Devices may be left idle, and a node without GPUs holds any number of processes.
        may_differ = name in ("ranks", "engines") and not processes.numbered
        fits = may_differ and (given[name] < value or not processes.has_gpus)
        if given[name] != value and not fits:
            raise Impossible(f"this makes {name} {value}, but the server sets {given[name]}; remove that field")
    return placed._replace(fields={name: given.get(name, value) for name, value in placed.fields.items()})


def _fit_trainer(processes: Processes) -> Placed:
    shares_a_gpu = processes.has_gpus and len(processes.devices) > len(processes.used)
    if shares_a_gpu or any(len(process) > 1 for process in processes.devices):
        raise Impossible("the trainer runs one process on each GPU; leave out the part after ':'")
    nodes = by_node(device for [device] in processes.devices)
    sizes = [len(devices) for devices in nodes.values()]
    if len(set(sizes)) > 1:
        found = " and ".join(map(str, sizes))
        raise Impossible(f"the trainer needs the same number of ranks on each of its nodes, but has {found}")
    return Placed([Slot.of(sorted(devices)) for devices in nodes.values()], {"ranks": sizes[0], "nodes": len(nodes)})


def _fit_engines(given: Json, processes: Processes) -> Placed:
    """Each node has one replica of the model server, which launches that node's engines."""
    if any(len(by_node(process)) > 1 for process in processes.devices):
        raise Impossible("one engine's GPUs must be on one node; a sampler spans nodes with whole engines on each")
    slots = [Slot.of(devices) for devices in by_node(processes.used).values()]
    if not processes.has_gpus:
        on_each = by_node(device for [device] in processes.devices)
        engines = [len(on_each[slot.node]) for slot in slots]
        launched = tuple(given.get("engines", count) for count in engines)
        return Placed(slots, {"engines": max(engines), "replicas": len(slots)}, launched)

    tp_size = given.get("tp_size", len(processes.devices[0]))
    for slot in slots:
        if len(slot.gpus) % tp_size:
            where = f" on node {slot.node}, and one engine's GPUs must be on one node" if len(slots) > 1 else ""
            raise Impossible(f"{len(slot.gpus)} GPUs can't be split into engines with a tp_size of {tp_size}{where}")
    engines = [len(slot.gpus) // tp_size for slot in slots]
    if processes.numbered and sorted(processes.devices) != share(processes.used, sum(engines)):
        raise Impossible(f"each engine takes {tp_size} GPUs of its own (tp_size); leave out the part after ':'")
    launched = tuple(min(count, given.get("engines", count)) for count in engines)
    return Placed(slots, {"engines": max(engines), "tp_size": tp_size, "replicas": len(slots)}, launched)


def _fit_replicas(given: Json, processes: Processes) -> Placed:
    replicas = given.get("replicas", len(processes.used))
    devices = processes.devices if processes.numbered else share(processes.used, replicas)
    return Placed([Slot.of(process) for process in devices], {"replicas": len(devices)})
