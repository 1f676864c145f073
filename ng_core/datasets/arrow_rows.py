"""Parquet files and Hugging Face datasets, whose values are typed."""

import base64
import math
from collections.abc import Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from importlib.util import find_spec
from typing import Any, BinaryIO
from uuid import UUID

from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.records import Record, too_long
from ng_core.jsontext import check_nesting, dumps
from ng_core.protocol.errors import UsageError, missing_extra


def read_parquet(file: BinaryIO, max_bytes: int, max_nesting: int) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    def microseconds(field: Any) -> Any:
        # Python has no nanoseconds: pyarrow would need pandas for them.
        timestamp = pyarrow.types.is_timestamp(field.type)
        return field.with_type(pyarrow.timestamp("us", field.type.tz)) if timestamp else field

    def rows(batch: Any) -> list[Any]:
        try:
            return list(batch.to_pylist(maps_as_pydicts="strict"))
        except (ValueError, OverflowError, KeyError) as error:
            if len(batch) == 1:
                return [ValueError(f"a value can't be read: {error}")]
            return [row for index in range(len(batch)) for row in rows(batch.slice(index, 1))]

    try:
        # Without a buffer size, pyarrow loads a whole row group, which may be the whole file.
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        schema = pyarrow.schema(map(microseconds, parquet.schema_arrow))
        batches = (batch.cast(schema, safe=False) for batch in parquet.iter_batches(128, use_threads=False))
        for number, row in enumerate((row for batch in batches for row in rows(batch)), 1):
            yield number, _record(row, max_bytes, max_nesting)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"not a whole Parquet file; copy or export it again ({error})") from None


def read_hub(name: str, options: DatasetOptions, max_bytes: int, max_nesting: int) -> Iterator[Record]:
    if not find_spec("datasets"):
        raise UsageError(missing_extra("hub", f"{name} is not a file, and a Hugging Face dataset"))
    import datasets

    try:
        # The cache is memory-mapped, and a second pass over it downloads nothing.
        loaded = datasets.load_dataset(name, options.dataset_subset, split=options.dataset_split)
        splits = loaded if isinstance(loaded, dict) else {options.dataset_split: loaded}
        if len(splits) > 1:
            raise ValueError(f"it has the splits {', '.join(map(str, splits))}")
        for number, row in enumerate(next(iter(splits.values())), 1):
            yield number, _record(row, max_bytes, max_nesting)
    # The library's errors, and those of the HTTP clients under it, share no base class.
    except Exception as error:
        reason = str(error).partition("\nExample of usage")[0].replace("\n", " ").rstrip(".")
        raise ValueError(
            f"not a file, and Hugging Face can't load it: {reason}; "
            "check the name, dataset_subset and dataset_split, and set HF_TOKEN for a private dataset"
        ) from None


def _record(row: Any, max_bytes: int, max_nesting: int) -> Any:
    if isinstance(row, ValueError):
        return row
    try:
        row = {name: _as_json(name, value) for name, value in row.items()}
        check_nesting(row, max_nesting)
    except ValueError as error:
        return error
    return row if len(dumps(row)) <= max_bytes else too_long(max_bytes)


def _as_json(column: str, value: Any) -> Any:
    match value:
        case str() | int() | None:
            return value
        case float():
            return value if math.isfinite(value) else None if math.isnan(value) else str(value)
        case dict():
            return {str(_as_json(column, key)): _as_json(column, member) for key, member in value.items()}
        case list() | tuple():
            return [_as_json(column, member) for member in value]
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case Decimal():
            return format(value, "f")
        case UUID():
            return str(value)
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return base64.b64encode(value).decode()
    raise ValueError(f"'{column}' holds a {type(value).__name__}, which has no JSON form")
