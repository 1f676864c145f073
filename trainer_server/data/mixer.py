"""The order in which a run draws tasks from its sources. No I/O."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from ng_core.jsontext import Json


@dataclass(frozen=True, order=True)
class GroupId:
    """A group is known by its source, and by how many tasks had been drawn from that before its own."""

    number: int
    source: str


class SourceMixer:
    """It mixes the sources by weight. A group stays open until it is trained on or given up, also across a restart."""

    def __init__(self, weights: dict[str, float], state: Json | None) -> None:
        state = state or {}
        self._weights = weights
        self._drawn: dict[str, int] = dict.fromkeys(weights, 0) | state.get("drawn", {})
        # Draws that take nothing of a source's share: those that were passed over, or made under other weights.
        self._uncounted: dict[str, int] = dict(state.get("uncounted", {}))
        self._again = [GroupId(*pair) for pair in state.get("open", [])]
        self.open = set(self._again)

    def next_group(self, passes_over: Callable[[GroupId], bool] = lambda _: False) -> GroupId:
        if self._again:
            return self._again.pop(0)
        name = min(self._weights, key=self._progress)
        while passes_over(group := GroupId(self._drawn[name], name)):
            self._drawn[name] += 1
            self._uncounted[name] = self._uncounted.get(name, 0) + 1
        self.open.add(group)
        self._drawn[name] += 1
        return group

    def state(self) -> Json:
        state = {"drawn": dict(self._drawn), "open": [[group.number, group.source] for group in sorted(self.open)]}
        return state | ({"uncounted": dict(self._uncounted)} if self._uncounted else {})

    def _progress(self, name: str) -> float:
        return (self._drawn[name] - self._uncounted.get(name, 0) + 0.5) / self._weights[name]


def remixed(state: Json, kept: Collection[str]) -> Json:
    """Return the state for other sources or weights. Those in `kept` go on from their place, and none must catch up."""
    drawn = {name: count for name, count in state["drawn"].items() if name in kept}
    still_open = [[number, name] for number, name in state["open"] if name in kept]
    return {"drawn": drawn, "open": still_open, "uncounted": dict(drawn)}
