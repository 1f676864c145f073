"""Hugging Face datasets. The library finds and downloads their files, and text files are read as any other is."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ng_core.datasets.files import read_file
from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.records import Record, joined
from ng_core.datasets.shards import choose_split
from ng_core.protocol.errors import UsageError, missing_extra

# The library would guess the types in these, and turn 007 into 7.
_TEXT_FORMATS = ("json", "csv")
# With one of these in its card, a dataset's files are not rows as they stand.
_LAYOUT_OPTIONS = ("field", "column_names", "names", "skiprows", "usecols", "comment", "escapechar")


def read_hub(
    name: str, revision: str | None, options: DatasetOptions, max_bytes: int, max_nesting: int
) -> Iterator[Record]:
    if not find_spec("datasets"):
        raise UsageError(missing_extra("hub", f"{name} is not a file, and a Hugging Face dataset"))
    import datasets

    from ng_core.datasets.arrow_rows import read_batches

    if revision and Path(name).exists():
        raise ValueError(f"the folder {name} would be read in its place, at whatever revision; move it away")
    with _library_errors():
        builder = datasets.load_dataset_builder(name, options.dataset_subset, revision=revision)
    has_layout = any(getattr(builder.config, option, None) for option in _LAYOUT_OPTIONS)
    if builder.info.builder_name in _TEXT_FORMATS and not has_layout:
        yield from _read_text_files(builder, options, max_bytes, max_nesting)
        return
    with _library_errors():
        # The cache is memory-mapped, and a second pass over it downloads nothing.
        loaded = datasets.load_dataset(name, options.dataset_subset, split=options.dataset_split, revision=revision)
    if isinstance(loaded, dict):
        loaded = loaded[choose_split(list(map(str, loaded)), None)]
    batches = (batch for table in loaded.with_format("arrow").iter(128) for batch in table.to_batches())
    yield from read_batches(batches, loaded.features.to_dict(), max_bytes, max_nesting)


def _read_text_files(builder: Any, options: DatasetOptions, max_bytes: int, max_nesting: int) -> Iterator[Record]:
    import datasets

    if not builder.config.data_files:
        raise ValueError("the Hub can't be reached, and the library's cache has retyped values; name a downloaded copy")
    addresses = {str(split): list(files) for split, files in builder.config.data_files.items()}
    split = choose_split(list(addresses), options.dataset_split)
    with _library_errors():
        manager = datasets.DownloadManager()
        files = list(map(Path, manager.iter_files(manager.download_and_extract(addresses[split]))))
    # What has been unpacked has no suffix.
    suffix = ".csv" if builder.info.builder_name == "csv" else ".json"
    if any(".jsonl" in Path(address).suffixes for address in addresses[split]):
        suffix = ".jsonl"
    parts = ((file.name, read_file(file, options, max_bytes, max_nesting, suffix)) for file in files)
    features = builder.info.features or {}
    labels = {column: feature.names for column, feature in features.items() if hasattr(feature, "names")}
    for number, row in joined(parts):
        yield number, _with_label_names(row, labels) if isinstance(row, dict) else row


def _with_label_names(row: dict[str, Any], labels: dict[str, list[str]]) -> dict[str, Any] | ValueError:
    from ng_core.datasets.arrow_values import label_name

    for column in row.keys() & labels.keys():
        value = row[column]
        # A CSV file has the label's number as text.
        if isinstance(value, str) and value not in labels[column] and value.removeprefix("-").isdecimal():
            value = int(value)
        try:
            row[column] = label_name(column, value, labels[column])
        except ValueError as error:
            return error
    return row


@contextmanager
def _library_errors() -> Iterator[None]:
    try:
        yield
    # The library's errors, and those of the HTTP clients under it, share no base class.
    except Exception as error:
        reason = str(error).partition("\nExample of usage")[0].replace("\n", " ").rstrip(".")
        raise ValueError(
            f"not a file, and Hugging Face can't load it: {reason}; "
            "check the name, dataset_subset and dataset_split, and set HF_TOKEN for a private dataset"
        ) from None
