"""The rollouts of a step that are saved, with the advantages that they were trained with. No I/O."""

from collections.abc import Iterator
from itertools import islice
from statistics import fmean
from typing import Literal

from ng_core.jsontext import Json
from ng_core.protocol.episode import Episode
from ng_core.protocol.rows import keep_aside
from trainer_server.data.batching import groups_in
from trainer_server.data.pool import Batch
from trainer_server.objectives.advantages import Estimator, Table


class RecordedEstimator:
    """It stands in for an estimator during one step, and remembers what that gave."""

    def __init__(self, estimate: Estimator) -> None:
        self._estimate = estimate
        # None if the advantages came from values instead.
        self.advantages: Table | None = None

    def __call__(self, returns: Table, tokens: list[list[list[int]]]) -> Table:
        self.advantages = self._estimate(returns, tokens)
        return self.advantages


def rows_to_save(batch: Batch, advantages: Table | None, most: int | Literal["all"]) -> list[Json]:
    """Return them in the order of drawing. Those that finish first would be the short ones."""
    return list(islice(_rows(batch, advantages), None if most == "all" else most))


def _rows(batch: Batch, advantages: Table | None) -> Iterator[Json]:
    by_trajectory: dict[int, list[float]] = {}
    if advantages is not None:
        groups = groups_in([outcome.episodes for outcome in batch.groups.values()])
        for trajectories, values in zip(groups, advantages, strict=True):
            for trajectory, turns in zip(trajectories, values, strict=True):
                by_trajectory[id(trajectory)] = [float(value) for value in turns]
    for outcome in sorted(batch.seen, key=lambda outcome: outcome.draw or 0):
        for row, episode in zip(outcome.rows, outcome.episodes, strict=False):
            yield _with_advantages(row, episode, by_trajectory)


def _with_advantages(row: Json, episode: Episode, by_trajectory: dict[int, list[float]]) -> Json:
    found = [by_trajectory.get(id(trajectory)) for trajectory in episode.trajectories]
    pairs = zip(row["episode"]["trajectories"], found, strict=True)
    trajectories = [trajectory | {"advantages": turns} for trajectory, turns in pairs]
    row = row | {"episode": row["episode"] | {"trajectories": trajectories}}
    if "advantage" in row:
        keep_aside(row, "advantage")
    means = [fmean(turns) for turns in found if turns]
    return row | {"advantage": fmean(means) if means else None}
