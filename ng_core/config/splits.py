"""The ways in which `auto` can split GPUs between a trainer and its sampler, and the one to start with. No I/O."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ng_core.config.devices import Device, Impossible, Processes, by_node
from ng_core.config.fitting import Component, Placed, fit

# On a larger cluster, the trainer grows by several nodes at a time.
_MAX_NODE_COUNTS = 32


class Split(NamedTuple):
    """The trainer's ranks and the sampler's engines, on all of their nodes. A plain replica counts as an engine."""

    ranks: int
    engines: int

    def __str__(self) -> str:
        return f"{self.ranks} rank{'s' * (self.ranks > 1)} and {self.engines} engine{'s' * (self.engines > 1)}"


class Layout(NamedTuple):
    split: Split
    trainer: Placed
    sampler: Placed


class Times(NamedTuple):
    """Seconds that one engine samples for, and that one rank trains on the same rollouts."""

    sampling: float
    update: float


def layouts_of(free: Sequence[Device], trainer: Component, sampler: Component) -> list[Layout]:
    """Return those that can be served, by their number of ranks. In all of them the trainer has the first node."""
    layouts: dict[Split, Layout] = {}
    refusal = ""
    for taken in _trainers_shares(free):
        try:
            layout = _layout(taken, sorted(set(free).difference(taken)), trainer, sampler)
        except Impossible as error:
            refusal = refusal or str(error)
        else:
            layouts.setdefault(layout.split, layout)
    if not layouts:
        raise Impossible(f"auto finds no split of {len(free)} GPUs that can be served; in the first, {refusal}")
    # Where the user has fixed one side's number, some splits only leave GPUs idle.
    useful: list[Layout] = []
    for split in sorted(layouts, reverse=True):
        if not useful or split.engines > useful[-1].split.engines:
            useful.append(layouts[split])
    return useful[::-1]


def first_layout(layouts: Sequence[Layout], earlier: Split | None, times: Times | None) -> Layout:
    """Where the run has left off, else where the slower side is soonest done, else at halves."""

    def distance(layout: Layout) -> float:
        if times:
            return max(times.sampling / layout.split.engines, times.update / layout.split.ranks)
        return abs(_gpus_of(layout.trainer) - _gpus_of(layout.sampler))

    return next((layout for layout in layouts if layout.split == earlier), None) or min(layouts, key=distance)


def _trainers_shares(free: Sequence[Device]) -> Iterator[list[Device]]:
    """It needs as many GPUs on each of its nodes. Fewer nodes come first."""
    nodes = list(by_node(free).values())
    stride = math.ceil(len(nodes) / _MAX_NODE_COUNTS)
    for count in sorted({1, *range(stride, len(nodes) + 1, stride)}):
        for each in range(1, min(map(len, nodes[:count])) + 1):
            if count * each < len(free):
                yield [device for devices in nodes[:count] for device in devices[:each]]


def _layout(ours: list[Device], theirs: list[Device], trainer: Component, sampler: Component) -> Layout:
    training = fit(trainer, Processes.one_each(ours))
    sampling = fit(sampler, Processes.one_each(theirs))
    ranks = training.fields["ranks"] * training.fields["nodes"]
    if ranks % trainer.rank_multiple:
        raise Impossible(f"the trainer's parallelism needs a multiple of {trainer.rank_multiple} ranks")
    training.fields["collocated"] = trainer.given.get("collocated", False)
    return Layout(Split(ranks, sum(sampling.engines) or len(sampling.slots)), training, sampling)


def _gpus_of(placed: Placed) -> int:
    return len({(slot.node, gpu) for slot in placed.slots for gpu in slot.gpus})
