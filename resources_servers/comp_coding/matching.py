"""The code in a reply, and whether what it gave is what was expected. No I/O."""

import contextlib
import math
import re
from typing import Any

from ng_core.jsontext import loads
from resources_servers.grading.answers import without_thinking

_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_TOLERANCE = {"rel_tol": 1e-6, "abs_tol": 1e-6}


def code_in(reply: str) -> str | None:
    """The last block that is marked as Python, else the last unmarked one."""
    _, *parts = without_thinking(reply).split("```")
    blocks = [part.partition("\n") for part in parts[:-1:2]]
    for wanted in (r"\s*py(thon3?)?\b.*", r"\s*"):
        if found := [code for info, _, code in blocks if re.fullmatch(wanted, info, re.IGNORECASE)]:
            return found[-1].rstrip().lstrip("\r\n")
    return None


def same_text(found: str, expected: str) -> bool:
    """Line by line and word by word. An expected number with a decimal point allows for rounding."""
    lines, wanted = ([line.split() for line in text.strip().split("\n")] for text in (found, expected))
    if list(map(len, lines)) != list(map(len, wanted)):
        return False
    return all(map(_same_word, found.split(), expected.split()))


def same_value(found: str, expected: Any) -> bool:
    with contextlib.suppress(ValueError, RecursionError, OverflowError):
        return _same(loads(found.encode()), expected)
    return False


def _same_word(word: str, expected: str) -> bool:
    if "." in expected and _DECIMAL.fullmatch(expected) and _DECIMAL.fullmatch(word):
        return math.isclose(float(word), float(expected), **_TOLERANCE)
    return word == expected


def _same(found: Any, expected: Any) -> bool:
    if isinstance(expected, float) and isinstance(found, int | float):
        return math.isclose(found, expected, **_TOLERANCE)
    if isinstance(expected, list) and isinstance(found, list):
        return len(found) == len(expected) and all(map(_same, found, expected))
    return bool(found == expected)
