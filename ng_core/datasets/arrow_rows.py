"""Parquet and Arrow files, whose values are typed. Importing this loads pyarrow."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from ng_core.datasets.arrow_values import as_json
from ng_core.datasets.records import Record, too_long
from ng_core.jsontext import Json, check_nesting, dumps, loads

_BATCH_BYTES = 1 << 20
# A file tells only the mean size of its rows, and too little for a value that repeats, so no batch is long.
_BATCH_ROWS = 16


def read_parquet(file: BinaryIO, max_bytes: int, max_nesting: int) -> Iterator[Record]:
    try:
        # Without a buffer size, pyarrow loads a whole row group, which may be the whole file.
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        features = _features_in(parquet.metadata.metadata) or _features_in(parquet.schema_arrow.metadata)
        yield from read_batches(_small_batches(parquet, max_bytes), features, max_bytes, max_nesting)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"not a whole Parquet file; copy or export it again ({error})") from None


def read_arrow(file: BinaryIO, max_bytes: int, max_nesting: int) -> Iterator[Record]:
    """An Arrow stream, as `save_to_disk` writes it."""
    try:
        stream = pyarrow.ipc.open_stream(file)
        yield from read_batches(stream, _features_in(stream.schema.metadata), max_bytes, max_nesting)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"not a whole Arrow stream; copy or save it again ({error})") from None


def read_batches(batches: Iterable[Any], features: Json, max_bytes: int, max_nesting: int) -> Iterator[Record]:
    number = 0
    stored = schema = None
    for batch in batches:
        if isinstance(batch, ValueError):
            number += 1
            yield number, batch
            continue
        if stored is None:
            stored = batch.schema
            schema = pyarrow.schema(map(_in_microseconds, stored))
            types = {field.name: field.type for field in schema}
        for row in _rows(batch if schema == stored else batch.cast(schema, safe=False), max_bytes):
            number += 1
            yield number, row if isinstance(row, ValueError) else _record(row, types, features, max_bytes, max_nesting)


def _small_batches(parquet: Any, max_bytes: int) -> Iterator[Any]:
    """Record batches, and an error in place of a row that the file's index shows to be too long."""
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        columns = map(group.column, range(group.num_columns))
        text_bytes = sum(column.total_uncompressed_size for column in columns if column.physical_type == "BYTE_ARRAY")
        # The size includes headers and offsets, hence the margin.
        if group.num_rows == 1 and text_bytes > 2 * max_bytes + _BATCH_BYTES:
            yield too_long(max_bytes)
            continue
        rows = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
        yield from parquet.iter_batches(max(1, min(rows, _BATCH_ROWS)), [index], use_threads=False)


def _features_in(metadata: dict[bytes, bytes] | None) -> Json:
    described = loads((metadata or {}).get(b"huggingface", b"{}"))
    return described.get("info", {}).get("features") or {}


def _in_microseconds(field: Any) -> Any:
    # Python has no nanoseconds: pyarrow would need pandas for them.
    timestamp = pyarrow.types.is_timestamp(field.type)
    return field.with_type(pyarrow.timestamp("us", field.type.tz)) if timestamp else field


def _rows(batch: Any, max_bytes: int) -> Iterator[Json | ValueError]:
    """A large batch is converted a row at a time, and so is one with a bad value, which then fails alone."""
    is_large = batch.get_total_buffer_size() > _BATCH_BYTES and batch.nbytes > _BATCH_BYTES
    if len(batch) == 1 and is_large and sum(map(_text_bytes, batch.columns)) > max_bytes:
        yield too_long(max_bytes)
        return
    if len(batch) == 1 or not is_large:
        try:
            rows = batch.to_pylist(maps_as_pydicts="strict")
        except (ValueError, OverflowError, KeyError) as error:
            rows = [ValueError(f"a value can't be read: {error}")] if len(batch) == 1 else None
        if rows is not None:
            yield from rows
            return
    for index in range(len(batch)):
        yield from _rows(batch.slice(index, 1), max_bytes)


def _text_bytes(array: Any) -> int:
    """About how much text an array holds, found without copying it."""
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_text_bytes, array.flatten()))
    if array.type.id in (pyarrow.lib.Type_LIST, pyarrow.lib.Type_LARGE_LIST):
        return _text_bytes(array.flatten())
    if array.type in (pyarrow.string(), pyarrow.large_string(), pyarrow.binary(), pyarrow.large_binary()):
        return int(array.nbytes) - 9 * len(array)  # Less each value's offset and null mark.
    return 0


def _record(row: Json, types: Json, features: Json, max_bytes: int, max_nesting: int) -> Json | ValueError:
    try:
        row = {name: as_json(name, value, types[name], features.get(name)) for name, value in row.items()}
        check_nesting(row, max_nesting)
    except ValueError as error:
        return error
    return row if len(dumps(row)) <= max_bytes else too_long(max_bytes)
