"""The slice that `+by=COLUMN` puts a row in. No I/O."""

import json
from typing import Any

from ng_core.jsontext import Json
from rollmesh.results.rows import at

MAX_SLICES = 1000
# A value's kind, and the value or its JSON text. Slices sort by this, and in it `true` is not 1.
Slice = tuple[str, Any]


def slice_of(row: Json, column: str) -> Slice | None:
    """Return None for a row without a value there. A name such as `meta.level` reaches into an object."""
    value = row[column] if column in row else at(row, *column.split("."))
    if value is None or value != value:
        return None
    if isinstance(value, bool):
        return "boolean", value
    if isinstance(value, int | float):
        return "number", value
    if isinstance(value, str):
        return "text", value
    return "whole", json.dumps(value, sort_keys=True)


def value_of(found: Slice) -> Any:
    kind, value = found
    return json.loads(value) if kind == "whole" else value


def label_of(value: Any) -> str:
    """Return a slice's value as a table shows it."""
    text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
