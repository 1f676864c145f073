"""The values that a sweep tries, from Hydra's comma syntax, and a name for each combination of them. No I/O."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ng_core.config.overrides import Override, parse_override
from ng_core.config.tree import Unreadable
from ng_core.jsontext import Json, dumps
from ng_core.protocol.errors import UsageError

MAX_RUNS = 1000
# A file system allows 255 bytes.
_MAX_NAME_CHARS = 200
_MAX_VALUE_CHARS = 40
_CHOICE = re.compile(r"choice\((.*)\)", re.DOTALL)
_RANGE = re.compile(r"range\(( *-?\d{1,18} *(?:, *-?\d{1,18} *){0,2})\)")
_HYDRA_FUNCTION = re.compile(r"(range|interval|glob|sort|shuffle|tag|int|float|str|bool)\(.*\)", re.DOTALL)
# Quoted text, a bracket or a comma. A quote within a word is an apostrophe.
_TOKEN = re.compile(r"""(?<!\w)(?:"(?:[^"\\]|\\.)*"|'[^']*')|[][{}(),]""", re.DOTALL)

# Each dotted key with its values.
Grid = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Combination:
    """It has one value for each swept key, and a name that depends on nothing else."""

    name: str
    values: Json

    def overrides(self) -> list[Override]:
        return [Override(tuple(key.split(".")), value) for key, value in self.values.items()]


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], Grid]:
    """Return the arguments that every run shares, and the values of those that are swept."""
    shared: list[str] = []
    grid: dict[str, list[Any]] = {}
    for argument in arguments:
        prefixed_key, _, text = argument.partition("=")
        key = prefixed_key.lstrip("+")
        alternatives = None if key.startswith("~") else _alternatives(key, text)
        is_shared = any(word.partition("=")[0].lstrip("+") == key for word in shared)
        if key in grid or (alternatives is not None and is_shared):
            raise UsageError(f"{key} is swept, so give it only once")
        if alternatives is None:
            shared.append(argument)
        else:
            grid[key] = [_value_of(key, alternative) for alternative in alternatives]
    return shared, grid


def combinations_of(grid: Grid) -> list[Combination]:
    """Return them in Hydra's order, in which the last key changes fastest."""
    if not grid:
        raise UsageError("nothing is swept; give a key several values, as in +seed=0,1")
    count = math.prod(map(len, grid.values()))
    if count > MAX_RUNS:
        raise UsageError(f"this sweep has {count:,} runs, and the most is {MAX_RUNS:,}")
    for key, values in grid.items():
        if not values:
            raise UsageError(f"{key} has no value to try")
        if len({dumps(value) for value in values}) < len(values):
            raise UsageError(f"{key} has one of its values twice")
    chosen = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
    return [Combination(_name_of(values), values) for values in chosen]


def as_text(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).replace("e-0", "e-")
    return value if isinstance(value, str) else dumps(value).decode()


def _alternatives(key: str, text: str) -> list[str] | None:
    """Return None for a value that is not swept."""
    if match := _RANGE.fullmatch(text):
        bounds = [int(number) for number in match[1].split(",")]
        if bounds[2:] == [0] or len(range(*bounds)) > MAX_RUNS:
            raise UsageError(f"{key}: {text} has more than {MAX_RUNS:,} values")
        return [str(number) for number in range(*bounds)]
    if match := _CHOICE.fullmatch(text):
        return list(_split_at_commas(match[1]))
    if match := _HYDRA_FUNCTION.fullmatch(text):
        raise UsageError(f"{key}: this use of Hydra's {match[1]}() is not supported; list the values with commas")
    alternatives = list(_split_at_commas(text))
    return alternatives if len(alternatives) > 1 else None


def _split_at_commas(text: str) -> Iterator[str]:
    """Commas in brackets or quotes do not count."""
    depth = 0
    start = 0
    for token in _TOKEN.finditer(text):
        if token[0] in ("[", "{", "("):
            depth += 1
        elif token[0] in ("]", "}", ")"):
            depth = max(0, depth - 1)
        elif token[0] == "," and not depth:
            yield text[start : token.start()].strip()
            start = token.end()
    yield text[start:].strip()


def _value_of(key: str, text: str) -> Any:
    if not text:
        raise UsageError(f"{key} has an empty value among its commas; write '' for empty text, and leave out spaces")
    try:
        return parse_override(f"{key}={text}").value
    except Unreadable as error:
        raise UsageError(error.problem.message) from None


def _name_of(values: Json) -> str:
    """The name has no comma, so that a later command can take the run's folder in a list or a sweep."""
    fields = [key.rpartition(".")[2] for key in values]
    parts = []
    for key in values:
        field = key.rpartition(".")[2]
        label = field if fields.count(field) == 1 else key
        parts.append(f"{_as_file_name(label)}={_as_file_name(values[key])}")
    name = "_".join(sorted(parts))
    return name if len(name) <= _MAX_NAME_CHARS else f"{name[:_MAX_NAME_CHARS]}-{_digest(name)}"


def _as_file_name(value: Any) -> str:
    text = as_text(value)
    safe = re.sub(r"[^A-Za-z0-9_.+-]+", "-", text)[-_MAX_VALUE_CHARS:]
    # The text `1` must not share a folder with the number.
    is_plain = safe == text and parse_override(f"key={text}").value == value
    return safe if is_plain else f"{safe.strip('-')}-{_digest(value)}"


def _digest(value: Any) -> str:
    return hashlib.sha256(dumps(value)).hexdigest()[:6]
