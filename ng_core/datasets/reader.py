"""Reads a dataset of any format as a stream of normalised rows."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from ng_core.datasets.arrow_rows import read_hub, read_parquet
from ng_core.datasets.columns import MissingColumn
from ng_core.datasets.csv_rows import read_table
from ng_core.datasets.json_rows import read_lines, read_values
from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.records import Record
from ng_core.datasets.task_folders import read_task_folders
from ng_core.datasets.tasks import normalise
from ng_core.jsontext import MAX_BODY_BYTES, MAX_NESTING, Json
from ng_core.protocol.errors import UsageError

# A column that none of the first rows has is a mistake in the settings, not in each row.
_ROWS_AHEAD = 100
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNKNOWN_FORMAT = "not a known format; save it as .jsonl, .json, .csv, .tsv or .parquet"


@dataclass(frozen=True, slots=True)
class Row:
    """A normalised row, or why it is unreadable. `line` is where it starts, or its number in a binary format."""

    line: int
    data: Json | None
    error: str | None


def read_rows(
    source: str, options: DatasetOptions, *, max_row_bytes: int = MAX_BODY_BYTES, max_nesting: int = MAX_NESTING
) -> Iterator[Row]:
    """Every row of a file or a Hugging Face dataset. A problem with the whole of it raises UsageError on reading."""
    try:
        if name := _hub_name(source):
            records = read_hub(name, options, max_row_bytes, max_nesting)
        else:
            records = _read_file(Path(source), options, max_row_bytes, max_nesting)
        yield from _normalised(records, options, max_nesting)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise UsageError(f"{source}: the gzip file is cut short or damaged; copy it again") from None
    except UnicodeError as error:
        raise UsageError(f"{source}: {error}; save the file as UTF-8, or set dataset_encoding") from None
    except FileNotFoundError:
        hint = f" (for a Hugging Face dataset, write hf://{source})" if _like_hub_name(source) else ""
        raise UsageError(f"{source}: no such file{hint}") from None
    except OSError as error:
        raise UsageError(f"{source}: can't be read: {error.strerror or error}") from None
    except ValueError as error:
        raise UsageError(f"{source}: {error}") from None


def _normalised(records: Iterator[Record], options: DatasetOptions, max_nesting: int) -> Iterator[Row]:
    held: list[Row] | None = []
    missing = None
    for line, value in records:
        try:
            if not isinstance(value, dict):
                raise value if isinstance(value, ValueError) else ValueError("the row must be an object: {...}")
            row = Row(line, normalise(value, options, max_nesting), None)
        except ValueError as error:
            row = Row(line, None, str(error))
            if isinstance(error, MissingColumn):
                missing = missing or row.error
        if held is None:
            yield row
            continue
        held.append(row)
        if row.data is None and missing and len(held) == _ROWS_AHEAD:
            break
        if row.data is not None or len(held) == _ROWS_AHEAD:
            yield from held
            held = None
    if held is not None:
        if missing or not held:
            raise ValueError(missing or "the dataset is empty: it has no rows")
        yield from held


def _hub_name(source: str) -> str | None:
    if source.startswith("hf://"):
        name = source.removeprefix("hf://")
        name = name.removeprefix("datasets/") if name.count("/") > 1 else name
        if not _HUB_NAME.fullmatch(name):
            raise ValueError("write a Hugging Face dataset as hf://owner/name, with dataset_subset and dataset_split")
        return name
    # A first part that is a folder here shows a path.
    return source if _like_hub_name(source) and not Path(source).parent.exists() else None


def _like_hub_name(source: str) -> bool:
    # A name may end in a version, such as v1.0, but not in an extension.
    return bool(_HUB_NAME.fullmatch(source)) and not Path(source).suffix[1:2].isalpha()


def _read_file(path: Path, options: DatasetOptions, max_bytes: int, max_nesting: int) -> Iterator[Record]:
    if path.is_dir():
        yield from read_task_folders(path, max_bytes)
        return
    if path.exists() and not path.is_file():
        raise ValueError("a dataset is read twice, so it can't be a pipe or a device; save it to a file")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with ExitStack() as stack:
        file: BinaryIO = stack.enter_context(path.open("rb"))
        if options.dataset_split or options.dataset_subset:
            raise ValueError("this is a file; remove dataset_split and dataset_subset, which are for Hugging Face")
        if _peek(file).startswith(b"\x1f\x8b"):
            file = cast(BinaryIO, stack.enter_context(gzip.open(file)))
        magic = _peek(file)
        if magic.startswith(b"version https://git-lfs"):
            raise ValueError("this is a Git LFS pointer; fetch the data with git lfs pull")
        if magic.startswith(b"PAR1") or (magic and suffix == ".parquet"):
            yield from read_parquet(file, max_bytes, max_nesting)
            return
        if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise ValueError(f"a spreadsheet or a zip archive is {_UNKNOWN_FORMAT}")

        encoding = next((name for mark, name in _MARKS.items() if magic.startswith(mark)), options.dataset_encoding)
        text = stack.enter_context(io.TextIOWrapper(file, encoding, errors="surrogateescape"))
        head = text.read(1 << 16)
        text.seek(0)
        if "\0" in head[:2]:
            raise ValueError("not UTF-8 text; if it is UTF-16, set dataset_encoding to utf-16-le or utf-16-be")
        if re.match(r"\s*\[" if suffix == ".json" else r"\s*\[\s*(\{|\]\s*\Z)", head):
            yield from read_values(text, max_bytes, max_nesting, array=True)
        elif re.match(r"\s*\{[ \t]*\n\s*\"", head):
            yield from read_values(text, max_bytes, max_nesting, array=False)
        elif suffix in (".jsonl", ".ndjson") or re.match(r'\s*(\{\s*"|\Z)', head):
            yield from read_lines(text, max_bytes, max_nesting)
        elif suffix == ".json":
            raise ValueError(f"must start with a JSON array or object, not {head.lstrip()[:20]!r}")
        elif suffix in (".csv", ".tsv", ".txt"):
            yield from read_table(text, head, options, max_bytes)
        else:
            raise ValueError(_UNKNOWN_FORMAT)


def _peek(file: BinaryIO) -> bytes:
    start = file.read(32)
    file.seek(0)
    return start
