"""What objectives and back ends tell each other of numbers: totals of metrics, and measures of tokens. No I/O."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple


class Total(NamedTuple):
    """A metric before it is averaged."""

    sum: float
    size: int


def add_totals(totals: dict[str, Total], more: dict[str, Total]) -> None:
    for name, total in more.items():
        so_far = totals.get(name, Total(0, 0))
        totals[name] = Total(so_far.sum + total.sum, so_far.size + total.size)


def means_of(totals: dict[str, Total]) -> dict[str, float]:
    return {name: total.sum / total.size for name, total in totals.items() if total.size}


Quantity = Literal["logprobs", "reference_logprobs", "values"]
# Takes samples, and gives a number for each of their tokens with loss, under the present weights.
Measure = Callable[[list[Any], Quantity], dict[Any, list[float]]]
