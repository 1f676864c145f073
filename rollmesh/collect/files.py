"""The four files of a run. A kill at any moment leaves them in a state that the next run can continue."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from ng_core.jsontext import Json, dumps, loads
from ng_core.locks import is_open_as, try_lock
from ng_core.protocol.errors import RunError, UsageError
from ng_core.run_outputs import CODE, FAILURES, LOGS, METRICS, RECORD, RUN_CONFIG
from rollmesh.collect.ownership import refuse_foreign_files
from rollmesh.collect.plan import FORMAT_VERSION, RunRecord
from rollmesh.collect.writing import replace_file, writing
from rollmesh.handover.run_config import is_run_config
from rollmesh.results.names import stem_of

Index = tuple[int, int]
START_AGAIN = "Pass +overwrite=true to discard it and start again, or choose another +output_jsonl_fpath."


def index_of(record: Json) -> Index:
    return record["_ng_task_index"], record["_ng_rollout_index"]


class RunFiles:
    """Rollouts and failures are appended; the other two, and the tidied failures, are replaced in one step."""

    def __init__(self, rollouts: Path) -> None:
        if rollouts.suffix in (".gz", ".csv", ".parquet") or not rollouts.name:
            raise UsageError(f"output_jsonl_fpath: {rollouts} must name a plain JSONL file, such as rollouts.jsonl")
        self.rollouts = rollouts
        self._stem = stem_of(rollouts)
        self.failures = rollouts.with_name(self._stem + FAILURES)
        self.metrics = rollouts.with_name(self._stem + METRICS)
        self.run = rollouts.with_name(self._stem + RECORD)
        self.logs = rollouts.with_name(self._stem + LOGS)
        self.code = rollouts.with_name(self._stem + CODE)
        self.run_config = rollouts.with_name(self._stem + RUN_CONFIG)
        self.paths = (rollouts, self.failures, self.metrics, self.run)
        # Where the newest line of each rollout that is still failed starts.
        self.failed: dict[Index, int] = {}
        self._failure_lines = 0
        self._record: Json | None = None
        self._saved_entries = 0
        # How long the rollouts file was after our last write to it.
        self._size: int | None = None

    def __enter__(self) -> Self:
        try:
            refuse_foreign_files(*self.paths)
            self.rollouts.parent.mkdir(parents=True, exist_ok=True)
            self.existed = self.rollouts.exists()
            self._fd = os.open(self.rollouts, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise UsageError(f"can't write {self.rollouts}: {error.strerror}") from None
        if not try_lock(self._fd):
            os.close(self._fd)
            raise UsageError(f"another collector is writing {self.rollouts}")
        return self

    def __exit__(self, *_: object) -> None:
        # Left empty, it would bring back the other files of a run that was given up by deleting this one.
        if not self.existed and self._record is None and is_open_as(self.rollouts, self._fd):
            self.rollouts.resolve().unlink(missing_ok=True)
        os.close(self._fd)

    def holds_work(self) -> bool:
        """Whether starting again would lose a score or an answer. Deleting the rollouts file gives both up."""
        if os.fstat(self._fd).st_size:
            return True
        return self.existed and any(line.get("verify_only") for _, _, line in self._lines(self.failures, mend=False))

    def saved_record(self) -> RunRecord | None:
        if not self.run.exists():
            return None
        record = _read_json(self.run)
        if isinstance(version := record.get("format_version"), int) and version > FORMAT_VERSION:
            raise UsageError(f"{self.run} has format_version {version}, from a newer Rollmesh; upgrade to resume it")
        with contextlib.suppress(ValueError):
            return self._with_input_found(RunRecord.model_validate(record))
        raise UsageError(f"{self.run} is damaged, so the run can't be resumed. {START_AGAIN}")

    def saved_metrics(self) -> Json:
        return _read_json(self.metrics)

    def load(self, on_scored: Callable[[Index, Json], None], on_failed: Callable[[Index, Json], bool]) -> None:
        """Replay what is saved. `on_failed` says whether a failure still stands."""
        for path in (self.rollouts, self.failures):
            for number, offset, record in self._lines(path, mend=True):
                try:
                    if path == self.rollouts:
                        on_scored(index_of(record), record)
                        continue
                    self._failure_lines += 1
                    if on_failed(index_of(record), record):
                        self.failed[index_of(record)] = offset
                except (LookupError, TypeError, ValueError):
                    raise UsageError(self._damaged(path, number, "is no rollout of this run, or repeats one")) from None

    def begin(self, record: Json, *, afresh: bool) -> None:
        self._stop_if_moved()
        with writing(self.run):
            if afresh:
                # In this order, so that old lines never stand under a new fingerprint.
                os.ftruncate(self._fd, 0)
                self.failures.unlink(missing_ok=True)
                self.metrics.unlink(missing_ok=True)
                if is_run_config(self.run_config):
                    self.run_config.unlink()
            self.failures.open("ab").close()
        self._record = record | {"suffix": self.rollouts.name.removeprefix(self._stem)}
        _write_json(self.run, self._record)

    def save_record(self) -> None:
        """Write it again if its fingerprint has grown."""
        if self._record and self._saved_entries != len(self._record["fingerprint"]["experiment"]):
            self._saved_entries = len(self._record["fingerprint"]["experiment"])
            self._stop_if_moved()
            _write_json(self.run, self._record)

    def mark_as_mixed(self, servers: str) -> None:
        """No config continues the run after this, not even the one that began it."""
        if self._record:
            self._record["fingerprint"]["experiment"]["what changed during the run"] = servers
            self._stop_if_moved()
            _write_json(self.run, self._record)

    def save_metrics(self, metrics: Json) -> None:
        self._stop_if_moved()
        _write_json(self.metrics, metrics)

    def add_rollout(self, record: Json) -> None:
        self._stop_if_edited()
        with writing(self.rollouts):
            _append(self._fd, record)
            self._size = os.fstat(self._fd).st_size
        self.failed.pop(index_of(record), None)

    def add_failure(self, record: Json) -> None:
        self._stop_if_moved()
        with writing(self.failures), self.failures.open("ab", buffering=0) as file:
            offset = file.tell()
            _append(file.fileno(), record)
        self.failed[index_of(record)] = offset
        self._failure_lines += 1

    def failure(self, index: Index) -> Json | None:
        if index not in self.failed:
            return None
        with self.failures.open("rb") as file:
            file.seek(self.failed[index])
            return loads(file.readline())  # type: ignore[no-any-return]

    def finish(self) -> None:
        """Leave only what is still failed in the failures file."""
        with writing(self.rollouts):
            os.fsync(self._fd)
        self._stop_if_moved()
        self._stop_if_edited()
        if self._failure_lines != len(self.failed):
            replace_file(self.failures, (dumps(self.failure(index)) + b"\n" for index in sorted(self.failed)))

    def _with_input_found(self, record: RunRecord) -> RunRecord:
        """Where the dataset is gone, the run's copy stands for it."""
        if os.path.exists(record.input) or not record.input_copy:
            return record
        copy = self.run.parent / record.input_copy
        return record.model_copy(update={"input": str(copy)}) if os.path.exists(copy) else record

    def _stop_if_moved(self) -> None:
        """Another run may have taken these names."""
        if not is_open_as(self.rollouts, self._fd):
            fix = "To go on, keep its files together and name their new place with +output_jsonl_fpath"
            raise RunError(f"{self.rollouts} has been moved or deleted during the run. {fix}")

    def _stop_if_edited(self) -> None:
        if self._size not in (None, os.fstat(self._fd).st_size):
            raise RunError(f"another program has changed {self.rollouts} during the run. Check it before you resume")

    def _lines(self, path: Path, *, mend: bool) -> Iterator[tuple[int, int, Json]]:
        """Each line's number, offset and record. A last line that a kill cut short is dropped."""
        if not path.exists():
            return
        with path.open("r+b") as file:
            offset = 0
            for number, line in enumerate(file, 1):
                whole = line.endswith(b"\n")
                try:
                    record = loads(line)
                except ValueError:
                    record = None
                if isinstance(record, dict):
                    if mend and not whole:
                        file.write(b"\n")
                    yield number, offset, record
                elif whole and line.strip():
                    raise UsageError(self._damaged(path, number, "is not a JSON object"))
                elif mend and not whole:
                    file.truncate(offset)
                offset += len(line)

    def _damaged(self, path: Path, line: int, what: str) -> str:
        return f"{path}: line {line} {what}. Delete that line and run the same command again."


def _write_json(path: Path, value: Json) -> None:
    data = json.dumps(value, indent=2).encode() + b"\n"
    if not (path.is_file() and path.read_bytes() == data):
        replace_file(path, [data])


def _read_json(path: Path) -> Json:
    try:
        value = loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def _append(fd: int, record: Json) -> None:
    data = dumps(record) + b"\n"
    written = 0
    try:
        while written < len(data):
            written += os.write(fd, data[written:])
    except OSError:
        os.ftruncate(fd, os.fstat(fd).st_size - written)
        raise
