"""The code in a reply, and whether what it gave is what was expected. No I/O."""

import ast
import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

from ng_core.jsontext import loads
from resources_servers.grading.answers import without_thinking

_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")
_BACKTICKS = re.compile("`{3,}")
_PYTHON = re.compile(r"\s*py(thon)?3?\b", re.IGNORECASE)
_TOLERANCE = {"rel_tol": 1e-6, "abs_tol": 1e-6}


def code_in(reply: str) -> str | None:
    """The last block that is marked as Python, else the last unmarked one."""
    blocks = list(_blocks(without_thinking(reply)))
    found = [code for info, code in blocks if _PYTHON.match(info)] or [code for info, code in blocks if not info]
    return found[-1].rstrip().lstrip("\r\n") if found else None


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    """Each closed block's info string and content. Backticks in prose or in a string are no fence."""
    fence = info = ""
    content: list[str] = []
    for line in text.split("\n"):
        before, ticks, after = _around_backticks(line)
        is_long_enough = bool(fence) and len(ticks) >= len(fence)
        # Python's mark shows that what seemed to open a block before it was prose.
        reopens = is_long_enough and not before.strip() and _PYTHON.match(after)
        if (reopens or not fence) and _opens(before, ticks, after):
            fence = ticks
            info = after.strip()
            content = []
        elif is_long_enough and (not before.strip() or not (after.strip() or "#" in before)):
            yield info, "\n".join([*content, before])
            fence = ""
        else:
            content.append(line)


def _around_backticks(line: str) -> tuple[str, str, str]:
    match = _BACKTICKS.search(line)
    return (line[: match.start()], match[0], line[match.end() :]) if match else (line, "", "")


def _opens(before: str, ticks: str, after: str) -> bool:
    if not ticks or "`" in after:
        return False
    if _PYTHON.match(after):
        return True
    return len(after.split()) <= 1 and (not before.strip() or before.rstrip().endswith(":"))


def same_text(found: str, expected: str) -> bool:
    """Line by line and word by word, without blank lines. An expected decimal allows for rounding."""
    lines, wanted = ([line.split() for line in text.split("\n") if line.strip()] for text in (found, expected))
    if list(map(len, lines)) != list(map(len, wanted)):
        return False
    return all(map(_same_word, found.split(), expected.split()))


def same_literal(found: str, expected: Any) -> bool:
    """As an assertion's `==` would compare them."""
    with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError):
        return bool(ast.literal_eval(found) == expected)
    return False


def same_value(found: str, expected: Any) -> bool:
    with contextlib.suppress(ValueError, RecursionError, OverflowError):
        return _same(loads(found.encode()), expected)
    return False


def _same_word(word: str, expected: str) -> bool:
    if "." in expected and _DECIMAL.fullmatch(expected) and _DECIMAL.fullmatch(word):
        return math.isclose(float(word), float(expected), **_TOLERANCE)
    whole = _WHOLE_FLOAT.fullmatch(word)
    return word == expected or bool(whole and whole[1] == expected)


def _same(found: Any, expected: Any) -> bool:
    if isinstance(expected, float) and isinstance(found, int | float):
        return math.isclose(found, expected, **_TOLERANCE)
    if isinstance(expected, list) and isinstance(found, list):
        return len(found) == len(expected) and all(map(_same, found, expected))
    return bool(found == expected)
