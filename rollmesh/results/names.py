"""The names of a run's files: the start that a collection's share, and those of a trainer's episodes."""

import re
from pathlib import Path

from ng_core.jsontext import loads
from ng_core.run_outputs import RECORD

EPISODES_FILE = re.compile(r"(step|validation)_([0-9]+)\.jsonl")
_EXTENSIONS = (".jsonl", ".ndjson", ".json")


def stem_of(rollouts: Path) -> str:
    """The name without its extension. The end of `qwen2.5-7b` is none, or `qwen2.5-14b` would share its files."""
    if rollouts.suffix in _EXTENSIONS or _is_stored_under_short_stem(rollouts):
        return rollouts.stem
    return rollouts.name


def _is_stored_under_short_stem(rollouts: Path) -> bool:
    """A run keeps the names that it began with."""
    try:
        if not rollouts.suffix or rollouts.with_name(rollouts.name + RECORD).exists():
            return False
        has_rollouts = rollouts.stat().st_size > 0
        record = loads(rollouts.with_name(rollouts.stem + RECORD).read_bytes())
    except (OSError, ValueError):
        return False
    if isinstance(record, dict) and "suffix" in record:
        return bool(record["suffix"] == rollouts.suffix)
    return has_rollouts
