"""Reads one file, in whichever format it is."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, cast

from ng_core.datasets.csv_rows import read_table
from ng_core.datasets.json_rows import read_lines, read_values
from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.records import Record, marked_encoding

_UNKNOWN_FORMAT = "not a known format; save it as .jsonl, .json, .csv, .tsv or .parquet"


def read_file(
    path: Path, options: DatasetOptions, max_bytes: int, max_nesting: int, suffix: str | None = None
) -> Iterator[Record]:
    """`suffix` stands in for the file's own."""
    suffix = suffix or Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        yield from _read(path, suffix, options, max_bytes, max_nesting)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise ValueError("the gzip file is cut short or damaged; copy it again") from None
    except UnicodeError as error:
        raise ValueError(f"{error}; save the file as UTF-8, or set dataset_encoding") from None


def _read(path: Path, suffix: str, options: DatasetOptions, max_bytes: int, max_nesting: int) -> Iterator[Record]:
    if path.exists() and not path.is_file():
        raise ValueError("a dataset is read twice, so it can't be a pipe or a device; save it to a file")
    with ExitStack() as stack:
        file: BinaryIO = stack.enter_context(path.open("rb"))
        if _peek(file).startswith(b"\x1f\x8b"):
            file = cast(BinaryIO, stack.enter_context(gzip.open(file)))
        magic = _peek(file)
        if magic.startswith(b"version https://git-lfs"):
            raise ValueError("this is a Git LFS pointer; fetch the data with git lfs pull")
        if magic.startswith(b"PAR1") or (magic and suffix in (".parquet", ".arrow")):
            from ng_core.datasets.arrow_rows import read_arrow, read_parquet

            yield from (read_arrow if suffix == ".arrow" else read_parquet)(file, max_bytes, max_nesting)
            return
        if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise ValueError(f"a spreadsheet or a zip archive is {_UNKNOWN_FORMAT}")

        encoding = marked_encoding(magic) or options.dataset_encoding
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
