"""Which files make up a dataset that is a folder or a pattern, in the order in which they are read."""

import glob
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ng_core.datasets.options import DatasetOptions
from ng_core.jsontext import loads

_FORMATS = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow"}
_NO_DATA = {"dataset_info.json", "dataset_infos.json"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
# A split's word between two other words, as in unit_test_writing. Words that only describe a file do not count.
_INSIDE_PHRASE = re.compile(
    rf"[a-z][-_ ]{_SPLIT.pattern}[-_ ](?!(?:set|data|dataset|split|part|shard)s?(?![a-z]))[a-z]{{3}}"
)


def is_pattern(source: str) -> bool:
    return bool(re.search(r"[*?[]", source)) and not Path(source).exists()


def files_matching(pattern: str) -> list[Path]:
    files = [Path(name) for name in glob.glob(str(Path(pattern).expanduser()), recursive=True)]
    if not (files := [file for file in files if file.is_file()]):
        raise ValueError("no file matches this pattern")
    return sorted(files, key=_natural_order)


def has_card(folder: Path) -> bool:
    """Whether it is a copy of a Hugging Face dataset whose card says which files belong to which subset and split."""
    card = folder / "README.md"
    if not card.is_file():
        return False
    front_matter = re.match(rb"\s*---\s(.*?)\n---", card.read_bytes(), re.DOTALL)
    return bool(front_matter and re.search(rb"(?m)^configs:", front_matter[1]))


def files_in(folder: Path, options: DatasetOptions) -> list[Path]:
    if options.dataset_subset:
        raise ValueError("this folder has no subsets; remove dataset_subset, and name the subset's folder")
    if (index := folder / "dataset_dict.json").is_file():
        return _saved_files(folder / choose_split(_listed_in(index, "splits"), options.dataset_split))
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        if options.dataset_split:
            raise ValueError("this folder holds one split; remove dataset_split")
        return _saved_files(folder)

    data_files = []
    for file in sorted(folder.rglob("*"), key=_natural_order):
        name = file.relative_to(folder)
        # Spark and others mark what is no data with a leading underscore.
        is_hidden = any(part.startswith((".", "_")) for part in name.parts)
        if _format_of(file) and not (is_hidden or file.name in _NO_DATA or file.is_dir()):
            data_files.append(name)
    if not data_files:
        raise ValueError("this folder has no data file, and no folder in it has a task.yaml or a task.toml")
    files = [folder / name for name in _files_of_split(data_files, options.dataset_split)]
    if other := next((file for file in files if _format_of(file) != _format_of(files[0])), None):
        raise ValueError(f"this folder has files of two formats, {files[0].name} and {other.name}; name a pattern")
    return files


def _files_of_split(names: list[Path], wanted: str | None) -> list[Path]:
    by_split: dict[str, list[Path]] = {}
    for name in names:
        split = _SPLIT.search(name.as_posix().lower())
        by_split.setdefault(split[1] if split else "unnamed", []).append(name)
    named = [split for split in by_split if split != "unnamed"]
    if wanted is None and len(named) == 1 and "unnamed" in by_split:
        for name in by_split[named[0]]:
            if _SPLIT.search(_INSIDE_PHRASE.sub("", name.as_posix().lower())):
                raise ValueError(
                    f"{name} looks like the split {named[0]}, and {by_split['unnamed'][0]} names none; "
                    f"set dataset_split to {named[0]} or unnamed, or name a pattern to read them together"
                )
        return names
    return by_split[choose_split(list(by_split), wanted)]


def choose_split(splits: list[str], wanted: str | None) -> str:
    """Splits are never joined unasked, or a model would train on its test."""
    if wanted is None and len(splits) == 1:
        return splits[0]
    if wanted is None or wanted not in splits:
        lacks = f"it has no split '{wanted}': " if wanted else ""
        raise ValueError(f"{lacks}it has the splits {', '.join(splits)}; choose one with dataset_split")
    return wanted


def partition_of(file: Path) -> dict[str, str]:
    """The columns that a partitioned table keeps in its folders' names, as in `level=hard/part-0.parquet`."""
    pairs = (part.partition("=") for part in file.parent.parts)
    return {name: unquote(value) for name, equals, value in pairs if equals and value != _NULL_PARTITION}


def _saved_files(folder: Path) -> list[Path]:
    """Those of `save_to_disk`, without the caches that may lie beside them."""
    return [folder / entry["filename"] for entry in _listed_in(folder / "state.json", "_data_files")]


def _listed_in(file: Path, key: str) -> list[Any]:
    content = loads(file.read_bytes())
    if not (isinstance(content, dict) and isinstance(content.get(key), list)):
        raise ValueError(f"{file.name} is not as save_to_disk writes it; save the dataset again")
    return list(content[key])


def _format_of(file: Path) -> str | None:
    """A shard counts whatever follows its format, so that one which can't be read is refused and not passed over."""
    return next((suffix for suffix in reversed(Path(file.name.lower()).suffixes) if suffix in _FORMATS), None)


def _natural_order(file: Path) -> list[str | int]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split("([0-9]+)", str(file)))]
