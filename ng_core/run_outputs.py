"""The names of a collection's files, and which entries of a folder are such. A user's data may share the folder."""

from collections.abc import Iterable
from pathlib import Path

from ng_core.atomic import draft_of

# Each follows the stem of the rollouts file's name.
FAILURES = "_failures.jsonl"
METRICS = "_metrics.json"
RECORD = "_run.json"
LOGS = "_logs"
CODE = "_code"
RUN_CONFIG = "_run_config.yaml"


def outputs_of(rollouts: Path) -> list[Path]:
    """Return the rollouts file and all that goes with it, including the drafts of the files that are replaced."""
    stems = dict.fromkeys((rollouts.stem, rollouts.name))
    files = [rollouts.with_name(stem + ending) for stem in stems for ending in (FAILURES, METRICS, RECORD, RUN_CONFIG)]
    folders = [rollouts.with_name(stem + ending) for stem in stems for ending in (LOGS, CODE)]
    return [rollouts, *files, *map(draft_of, files), *folders]


def outputs_among(folder: Path, names: Iterable[str]) -> set[str]:
    """The names that belong to a run whose record is among them."""
    stems = [name.removesuffix(RECORD) for name in names if name.endswith(RECORD) and _is_record(folder / name)]
    return {output.name for stem in stems for output in outputs_of(folder / f"{stem}.jsonl")}


def _is_record(file: Path) -> bool:
    try:
        text = file.read_bytes()
    except OSError:
        return False
    return b'"format_version"' in text and b'"row_digests"' in text
