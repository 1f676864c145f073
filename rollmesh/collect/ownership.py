"""A run has several files but is given one name. It must not take another's file by one of the other names."""

from pathlib import Path

from ng_core.jsontext import MAX_BODY_BYTES, loads
from ng_core.protocol.errors import UsageError

_FIX = "Move it, or choose another +output_jsonl_fpath."


def refuse_foreign_files(rollouts: Path, failures: Path, metrics: Path, run: Path) -> None:
    """Whatever `overwrite` says, which is about the run that has this name."""
    if rollouts.name.endswith("_failures.jsonl"):
        other = rollouts.with_name(rollouts.name.removesuffix("failures.jsonl") + "run.json")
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
    other = rollouts.with_name(run.name.removesuffix("_run.json") + suffix)
    if record and other != rollouts and other.exists():
        raise UsageError(f"{run} is the record of the run in {other}; choose another +output_jsonl_fpath")
    if failures.exists() and (failures.with_name(f"{failures.stem}_run.json").exists() or _is_no_failure(failures)):
        raise UsageError(f"{failures} exists, and does not hold this run's failures. {_FIX}")
    if metrics.exists() and not {"format_version", "expected"} <= (_object_in(metrics) or {}).keys():
        raise UsageError(f"{metrics} exists, and does not hold a run's metrics. {_FIX}")


def _is_no_failure(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64)
    # Each of our lines begins like this, and a kill may have cut the first one short.
    return not b'{"agent_ref":'.startswith(start[:13]) and "error" not in (_object_in(path, first_line=True) or {})


def _object_in(path: Path, *, first_line: bool = False) -> dict[str, object] | None:
    try:
        with path.open("rb") as file:
            value = loads(file.readline(2 * MAX_BODY_BYTES) if first_line else file.read(2 * MAX_BODY_BYTES))
    except (OSError, ValueError):
        return None
    return value if isinstance(value, dict) else None
