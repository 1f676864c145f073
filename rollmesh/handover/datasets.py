"""Copying a dataset with the files that its pattern matches, or with the pictures that its rows name."""

import contextlib
import os
from pathlib import Path

from ng_core.config.settings import Settings
from ng_core.config.tree import leaves
from ng_core.datasets.media import PICTURE_FILE
from ng_core.datasets.reader import read_records
from ng_core.datasets.shards import files_matching, is_pattern
from ng_core.protocol.errors import UsageError
from rollmesh.handover.copying import FileCopy

# A dataset whose first rows name no picture is not read further.
_ROWS_SAMPLED = 100


def add_dataset(copy: FileCopy, dataset: Path, settings: Settings) -> None:
    """`dataset` is an absolute path, or an absolute pattern."""
    if is_pattern(str(dataset)):
        with contextlib.suppress(ValueError):  # The run itself says that nothing matches.
            for file in files_matching(str(dataset)):
                copy.add_data(file)
    elif dataset.is_file():
        copy.add_data(dataset, lambda: _pictures_of(dataset, settings))
    else:
        copy.add_data(dataset)


def place_of_pattern(copy: FileCopy, pattern: Path) -> Path:
    folder = next(parent for parent in pattern.parents if not is_pattern(str(parent)))
    return (copy.place_of(folder) or folder) / pattern.relative_to(folder)


def absolute_pattern(name: object) -> Path | None:
    """Return None for anything but a pattern of this machine's files."""
    if isinstance(name, str) and not name.startswith("hf://") and is_pattern(name):
        return Path(os.path.abspath(os.path.expanduser(name)))
    return None


def _pictures_of(dataset: Path, settings: Settings) -> dict[str, Path]:
    """Return each picture's file under its relative name. It lies beside the dataset, or in the working folder."""
    pictures: dict[str, Path] = {}
    limits = {"max_row_bytes": settings.max_body_bytes, "max_nesting": settings.max_nesting}
    records = read_records(str(dataset), settings.model_copy(update={"dataset_split": None}), **limits)
    with contextlib.suppress(UsageError):  # The run itself says what is wrong with it.
        for number, (_, row) in enumerate(records):
            if number >= _ROWS_SAMPLED and not pictures:
                break
            for _, name in leaves(row):
                if isinstance(name, str) and PICTURE_FILE.search(name[-8:]) and not os.path.isabs(name):
                    places = (dataset.parent / name, Path.cwd() / name)
                    if file := next(filter(os.path.isfile, places), None):
                        pictures[name] = file
    return pictures
