"""The small files beside a run's rollouts. Any of them may be missing, half written or of another shape."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ng_core.jsontext import Json
from rollmesh.results.rows import number, parse

# For each metric, its value at each step.
Curves = dict[str, dict[float, float]]


def bytes_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def object_in(path: Path) -> Json:
    return parse(bytes_of(path)) or {}


def rows_in(path: Path) -> Iterator[Json]:
    return filter(None, map(parse, bytes_of(path).splitlines()))


def curves_of(rows: Iterable[Json]) -> Curves:
    curves: Curves = {}
    for row in rows:
        if (step := number(row.get("step"))) is not None:
            for name, given in row.items():
                if name != "step" and (value := number(given)) is not None:
                    curves.setdefault(name, {})[step] = value
    return curves


def as_lists(curves: Curves) -> dict[str, list[list[float]]]:
    """Return each metric's steps and its values, as a chart takes them."""
    return {name: [list(values), list(values.values())] for name, values in curves.items()}
