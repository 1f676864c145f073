"""What a collection and an export may replace: only files of their own kind, and never a user's."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

from ng_core.jsontext import MAX_BODY_BYTES, loads
from ng_core.protocol.errors import UsageError
from ng_core.run_outputs import FAILURES, RECORD
from rollmesh.results.names import stem_of

_FIX = "Move it, or choose another +output_jsonl_fpath."
# A run's first lines may be damaged ones.
_LINES_SAMPLED = 100
_EXPORTED_COLUMNS = (["messages", "tools"], ["prompt", "chosen", "rejected", "tools"])


def refuse_foreign_files(rollouts: Path, failures: Path, metrics: Path, run: Path) -> None:
    """Whatever `overwrite` says, which is about the run that has this name."""
    if rollouts.name.endswith(FAILURES):
        other = rollouts.with_name(rollouts.name.removesuffix(FAILURES) + RECORD)
        if other.exists():
            raise UsageError(
                f"{rollouts} is for the failures of the run in {other}; choose another +output_jsonl_fpath"
            )
    record = _object_in(run)
    # Beside a run's rollouts, a record that can't be read is a damaged one.
    is_damaged = record is None and "_ng_task_index" in (_object_in(rollouts, first_line=True) or {})
    if run.exists() and not is_damaged and not {"format_version", "fingerprint"} <= (record or {}).keys():
        raise UsageError(f"{run} exists, and is no run's record. {_FIX}")
    # Two runs whose names differ only in the suffix would share the other files.
    suffix = str((record or {}).get("suffix", ".jsonl"))
    other = rollouts.with_name(run.name.removesuffix(RECORD) + suffix)
    if record and other != rollouts and other.exists():
        raise UsageError(f"{run} is the record of the run in {other}; choose another +output_jsonl_fpath")
    if failures.exists() and (failures.with_name(failures.stem + RECORD).exists() or _is_no_failure(failures)):
        raise UsageError(f"{failures} exists, and does not hold this run's failures. {_FIX}")
    if metrics.exists() and not {"format_version", "expected"} <= (_object_in(metrics) or {}).keys():
        raise UsageError(f"{metrics} exists, and does not hold a run's metrics. {_FIX}")
    if rollouts.is_file() and rollouts.stat().st_size:
        if not run.exists():
            raise UsageError(f"{rollouts} exists, and {run} is missing, so no record says that a run wrote it. {_FIX}")
        if not _holds_rollouts(rollouts):
            raise UsageError(f"{rollouts} exists, and does not hold a run's rollouts. {_FIX}")


def refuse_needed_export_target(target: Path, source: Path) -> None:
    """An export never replaces a file that a run needs."""
    for record in _records_beside(source):
        dataset = str((_object_in(record) or {}).get("input", ""))
        if os.path.exists(dataset) and target.samefile(dataset):
            raise UsageError(f"{target} is the dataset of the run in {source}; choose another +output_jsonl_fpath")
    if records := _records_beside(target):
        raise UsageError(f"{target} belongs to the run in {records[0]}; choose another +output_jsonl_fpath")


def refuse_foreign_export_target(target: Path, is_exported: Callable[[bytes], bool]) -> None:
    """An export replaces only an empty file, or one of which it could have written each line."""
    try:
        with target.open("rb") as file:
            is_export = all(map(is_exported, iter(lambda: file.readline(4 * MAX_BODY_BYTES), b"")))
    except OSError as error:
        raise UsageError(f"can't read {target}: {error.strerror}") from None
    if not is_export:
        raise UsageError(f"{target} exists, and is not as an export wrote it. {_FIX}")


def _records_beside(path: Path) -> list[Path]:
    """The records of the runs whose rollouts or failures would have this name."""
    stems = (stem_of(path), path.stem, path.name.removesuffix(FAILURES))
    return [record for stem in stems if os.path.exists(record := path.with_name(stem + RECORD))]


def is_exported_chat(line: bytes) -> bool:
    """An export has no record, but few other files have just these columns, with `tools` as text."""
    row = _object_from(line) or {}
    return list(row) in _EXPORTED_COLUMNS and isinstance(row["tools"], str)


def _holds_rollouts(path: Path) -> bool:
    with path.open("rb") as file:
        for number, line in enumerate(itertools.islice(file, _LINES_SAMPLED)):
            row = _object_from(line)
            if row is not None and "_ng_task_index" in row:
                return True
            # A kill may have cut the only line short.
            if number == 0 and row is None and line.startswith(b"{") and not line.endswith(b"\n"):
                return True
    return False


def _is_no_failure(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64)
    # Each of our lines begins like this, and a kill may have cut the first one short.
    return not b'{"agent_ref":'.startswith(start[:13]) and "error" not in (_object_in(path, first_line=True) or {})


def _object_in(path: Path, *, first_line: bool = False) -> dict[str, object] | None:
    try:
        with path.open("rb") as file:
            return _object_from(file.readline(2 * MAX_BODY_BYTES) if first_line else file.read(2 * MAX_BODY_BYTES))
    except OSError:
        return None


def _object_from(data: bytes) -> dict[str, object] | None:
    try:
        value = loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
