"""A filter on a numeric field, such as `n_rows:<3`. No I/O."""

import operator
import re
from collections.abc import Callable
from typing import NamedTuple

_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_COMPARISON = re.compile(rf"(=|!=|<=?|>=?|)({_NUMBER})")
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})")
_OPERATORS = {
    "": operator.eq,
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Condition(NamedTuple):
    field: str
    holds: Callable[[float], bool]


def parse_condition(text: str) -> Condition:
    """A range includes both of its ends."""
    field, _, test = text.rpartition(":")
    if comparison := _COMPARISON.fullmatch(test):
        compare = _OPERATORS[comparison[1]]
        bound = float(comparison[2])
        return Condition(field, lambda value: compare(value, bound))
    if ends := _RANGE.fullmatch(test):
        low, high = sorted(map(float, ends.groups()))
        return Condition(field, lambda value: low <= value <= high)
    raise ValueError(f"'{test}' is no number, comparison such as <3, or range such as 2..5")
