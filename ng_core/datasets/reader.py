"""Reads a dataset of any format as a stream of normalised rows."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path

from ng_core.datasets.columns import MissingColumn
from ng_core.datasets.files import read_file
from ng_core.datasets.hub import read_hub
from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.records import Record, joined
from ng_core.datasets.shards import files_in, files_matching, has_card, is_pattern, partition_of
from ng_core.datasets.task_folders import has_tasks, read_task_folders
from ng_core.datasets.tasks import normalise
from ng_core.jsontext import MAX_BODY_BYTES, MAX_NESTING, Json
from ng_core.protocol.errors import UsageError

# A column that none of the first rows has is a mistake in the settings, not in each row.
_ROWS_AHEAD = 100
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?")


# It takes a row, the options and the deepest nesting, and gives the row in one form or raises ValueError.
RowReader = Callable[[Json, DatasetOptions, int], Json]


@dataclass(frozen=True, slots=True)
class Row:
    """A normalised row, or why it is unreadable. `line` is where it starts in a text file, and else its number."""

    line: int
    data: Json | None
    error: str | None


def read_rows(
    source: str,
    options: DatasetOptions,
    *,
    max_row_bytes: int = MAX_BODY_BYTES,
    max_nesting: int = MAX_NESTING,
    read_row: RowReader | None = None,
) -> Iterator[Row]:
    """Every row of a file, a folder, a pattern or a Hub dataset. A problem with the whole raises UsageError.

    Without `read_row`, the rows are tasks.
    """
    with _reading(source):
        read_row = read_row or partial(normalise, folder=picture_folder(source))
        records = _records(source, options, max_row_bytes, max_nesting)
        yield from _normalised(records, options, max_nesting, read_row)


def read_records(source: str, options: DatasetOptions, *, max_row_bytes: int, max_nesting: int) -> Iterator[Record]:
    """Yield the same rows as the dataset has them, before they are given a request and an expected answer."""
    with _reading(source):
        yield from _records(source, options, max_row_bytes, max_nesting)


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        if error.filename and Path(error.filename) != Path(source):
            raise UsageError(f"{source}: {error.filename} is missing") from None
        hint = f" (for a Hugging Face dataset, write hf://{source})" if _like_hub_name(source) else ""
        raise UsageError(f"{source}: no such file{hint}") from None
    except OSError as error:
        raise UsageError(f"{source}: can't be read: {error.strerror or error}") from None
    except ValueError as error:
        raise UsageError(f"{source}: {error}") from None


def picture_folder(source: str) -> Path | None:
    """Return where a dataset's pictures are looked for. One from the Hub must not name this machine's files."""
    if _hub_name(source):
        return None
    path = Path(source)
    if is_pattern(source):
        return _root_of_pattern(path)
    return path if path.is_dir() else path.parent


def _root_of_pattern(pattern: Path) -> Path:
    return Path(*takewhile(lambda part: not re.search(r"[*?[]", part), pattern.parts)).expanduser()


def _normalised(
    records: Iterator[Record], options: DatasetOptions, max_nesting: int, read_row: RowReader
) -> Iterator[Row]:
    held: list[Row] | None = []
    missing = None
    for line, value in records:
        try:
            if not isinstance(value, dict):
                raise value if isinstance(value, ValueError) else ValueError("the row must be an object: {...}")
            row = Row(line, read_row(value, options, max_nesting), None)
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


def _records(source: str, options: DatasetOptions, max_bytes: int, max_nesting: int) -> Iterator[Record]:
    path = Path(source)
    if hub := _hub_name(source):
        return read_hub(hub["name"], hub["revision"], options, max_bytes, max_nesting)
    if path.is_dir():
        if has_tasks(path):
            return read_task_folders(path, max_bytes)
        if has_card(path):
            return read_hub(source, None, options, max_bytes, max_nesting)
        return _read_shards(files_in(path, options), path, options, max_bytes, max_nesting)
    if (options.dataset_split or options.dataset_subset) and (path.exists() or is_pattern(source)):
        raise ValueError("this names files; remove dataset_split and dataset_subset, which are for whole datasets")
    if is_pattern(source):
        return _read_shards(files_matching(source), _root_of_pattern(path), options, max_bytes, max_nesting)
    return read_file(path, options, max_bytes, max_nesting)


def _read_shards(
    files: list[Path], root: Path, options: DatasetOptions, max_bytes: int, max_nesting: int
) -> Iterator[Record]:
    def records(file: Path) -> Iterator[Record]:
        partition = partition_of(file.relative_to(root))
        for line, row in read_file(file, options, max_bytes, max_nesting):
            if isinstance(row, dict):
                row |= {name: value for name, value in partition.items() if name not in row}
            yield line, row

    return joined((str(file.relative_to(root)), records(file)) for file in files)


def _hub_name(source: str) -> re.Match[str] | None:
    if source.startswith("hf://"):
        name = source.removeprefix("hf://")
        name = name.removeprefix("datasets/") if name.partition("@")[0].count("/") > 1 else name
        if not (match := _HUB_NAME.fullmatch(name)):
            raise ValueError("write a Hugging Face dataset as hf://owner/name, with dataset_subset and dataset_split")
        return match
    # A first part that is a folder here shows a path.
    return _HUB_NAME.fullmatch(source) if _like_hub_name(source) and not Path(source).parent.exists() else None


def _like_hub_name(source: str) -> bool:
    # A name may end in a version, such as v1.0, but not in an extension.
    return bool(_HUB_NAME.fullmatch(source)) and "@" not in source and not Path(source).suffix[1:2].isalpha()
