"""From which step a share is higher than before. No I/O."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ng_core.jsontext import Json

# How much likelier two shares must make the counts than one share does, as a natural logarithm. Where there is no
# change, the best of the splits seldom gains this much.
_LEAST_GAIN = 5.0


class Count(NamedTuple):
    step: int
    hits: int
    total: int


class Rise(NamedTuple):
    step: int
    share_before: float
    share_from: float


def clearest_rise(counts: Sequence[Count]) -> Rise | None:
    """Return the most likely change point of a binomial share, if it is a rise that chance would hardly give."""
    all_hits = sum(count.hits for count in counts)
    all_total = sum(count.total for count in counts)
    best = None
    best_likelihood = _log_likelihood(all_hits, all_total) + _LEAST_GAIN
    hits_before = 0
    total_before = 0
    for count in counts:
        hits_from = all_hits - hits_before
        total_from = all_total - total_before
        likelihood = _log_likelihood(hits_before, total_before) + _log_likelihood(hits_from, total_from)
        is_rise = hits_from * total_before > hits_before * total_from
        if is_rise and likelihood > best_likelihood:
            best_likelihood = likelihood
            best = Rise(count.step, hits_before / total_before, hits_from / total_from)
        hits_before += count.hits
        total_before += count.total
    return best


def _log_likelihood(hits: int, total: int) -> float:
    return sum(part * math.log(part / total) for part in (hits, total - hits) if part)


def rise_in(metrics: Sequence[Json], share: str) -> Json | None:
    """Find the rise in a review's training steps, or in its validations if it has no other steps."""
    rows = [row for row in metrics if row["count"] and row["split"]]
    rows = [row for row in rows if row["split"] == "train"] or rows
    rise = clearest_rise([Count(row["step"], round(row[share] * row["count"]), row["count"]) for row in rows])
    return rise._asdict() if rise else None
