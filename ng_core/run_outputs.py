"""Which entries of a folder a collection has written. A user's data may share a folder with them."""

from collections.abc import Iterable
from pathlib import Path

_RECORD = "_run.json"


def outputs_of(rollouts: Path) -> list[Path]:
    """The rollouts file and all that goes with it, including the drafts of the files that are replaced."""
    stems = dict.fromkeys((rollouts.stem, rollouts.name))
    names = [f"{stem}_{ending}" for stem in stems for ending in ("failures.jsonl", "metrics.json", "run.json")]
    drafts = [f".{name}.draft" for name in names]
    return [rollouts, *map(rollouts.with_name, [*names, *drafts, *(f"{stem}_logs" for stem in stems)])]


def outputs_among(folder: Path, names: Iterable[str]) -> set[str]:
    """The names that belong to a run whose record is among them."""
    stems = [name.removesuffix(_RECORD) for name in names if name.endswith(_RECORD) and _is_record(folder / name)]
    return {output.name for stem in stems for output in outputs_of(folder / f"{stem}.jsonl")}


def _is_record(file: Path) -> bool:
    try:
        text = file.read_bytes()
    except OSError:
        return False
    return b'"format_version"' in text and b'"row_digests"' in text
