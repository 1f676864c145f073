"""A run's files. A kill at any moment leaves them in a state that the next start can continue."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from ng_core.config.fingerprint import changes
from ng_core.jsontext import Json, dumps, loads
from ng_core.locks import try_lock
from ng_core.protocol.errors import UsageError

FORMAT_VERSION = 1
_STATE = "trainer_state.json"
_START_AGAIN = "Pass +overwrite=true to discard it and start again, or choose another +output_dir or +trial_name."


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.final, self.sync, self._checkpoints = path / "final", path / ".rollmesh_sync", path / "checkpoints"
        self._metrics, self._failures = path / "metrics.jsonl", path / "failures.jsonl"
        self._episodes, self._record, self._scratch = path / "episodes", path / "run.json", path / ".rollmesh_scratch"
        # Everything that starting again deletes. The checkpoints go first, so that they never outlive the rest.
        self._results = (self._checkpoints, self.final, self._metrics, self._failures, self._episodes)
        self.rows: list[Json] = []
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UsageError(f"can't write in {path}: {error.strerror}") from None
        if not try_lock(self._lock):
            raise UsageError(f"another trainer is writing in {path}")

    def checkpoints(self) -> list[Path]:
        """Oldest first. One gets its name only when it is whole."""
        found = [path for path in self._checkpoints.glob("step_*") if path.name[5:].isdecimal()]
        return sorted(found, key=lambda path: int(path.name[5:]))

    def saved_state(self, fingerprint: Json) -> Json | None:
        """The state of the newest checkpoint, if this run may continue it; None if there is nothing to lose."""
        if not (checkpoints := self.checkpoints()):
            foreign = not self._is_ours() and next(filter(Path.exists, (*self._results, self._record)), None)
            if kept := self.final if self.final.exists() else foreign:
                raise UsageError(f"{kept} exists, but there is no checkpoint to resume from. {_START_AGAIN}")
            return None
        try:
            state: Json = loads((checkpoints[-1] / _STATE).read_bytes())
            if state["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{checkpoints[-1]} is from a newer Rollmesh; upgrade to resume it")
            reasons = changes(state["fingerprint"], fingerprint)
        except (OSError, ValueError, LookupError, TypeError):
            raise UsageError(f"{checkpoints[-1]} is damaged. Delete it to resume from the one before") from None
        if reasons:
            listed = "".join(f"\n  {reason}" for reason in reasons)
            raise UsageError(f"{self.path} holds a run that this one can't continue:{listed}\n{_START_AGAIN}")
        return state

    def would_delete(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to(result.resolve()) for result in self._results)

    def begin(self, step: int | None, fingerprint: Json) -> None:
        """Start afresh, or drop what was written after the checkpoint of this step."""
        for result in self._results if step is None else ():
            self._remove(result)
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._replace(self._record, dumps({"format_version": FORMAT_VERSION, "fingerprint": fingerprint}))
        self.rows = self.saved_rows(step or 0)
        self._replace(self._metrics, _lines(self.rows))
        for path in self._episodes.glob("*_*.jsonl"):
            if (number := path.stem.rpartition("_")[2]).isdecimal() and int(number) > (step or 0):
                path.unlink()

    def saved_rows(self, last_step: int) -> list[Json]:
        rows = []
        for line in self._metrics.read_bytes().splitlines() if self._metrics.exists() else ():
            with contextlib.suppress(ValueError, LookupError, TypeError):  # A kill may have cut the last one.
                rows += [row] if (row := loads(line))["step"] <= last_step else []
        return rows

    def add_row(self, row: Json) -> None:
        self.rows.append(row)
        with self._metrics.open("ab") as file:
            file.write(_lines([row]))

    def add_failure(self, failure: Json) -> None:
        self._failures.touch()
        size = self._failures.stat().st_size
        try:
            with self._failures.open("ab") as file:
                file.write(_lines([failure]))
        except OSError:
            os.truncate(self._failures, size)  # Or a resumed run would go on in the middle of a line.
            raise

    def save_episodes(self, name: str, rows: list[Json]) -> None:
        if rows:
            self._episodes.mkdir(exist_ok=True)
            self._replace(self._episodes / f"{name}.jsonl", _lines(rows))

    def save_checkpoint(self, state: Json, write: Callable[[Path], None], keep_last: int) -> None:
        self._checkpoints.mkdir(exist_ok=True)
        self._write_whole(self._checkpoints / f"step_{state['step']}", state, write)
        for old in self.checkpoints()[:-keep_last]:
            self._remove(old)

    def save_final(self, step: int, write: Callable[[Path], None]) -> None:
        self._write_whole(self.final, {"step": step}, write)

    def final_step(self) -> int | None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return int(loads((self.final / _STATE).read_bytes())["step"])
        return None

    def close(self) -> None:
        shutil.rmtree(self.sync, ignore_errors=True)
        os.close(self._lock)

    def _is_ours(self) -> bool:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            return bool(loads(self._record.read_bytes()).keys() >= {"format_version", "fingerprint"})
        return False

    def _write_whole(self, folder: Path, state: Json, write: Callable[[Path], None]) -> None:
        """Fill a folder elsewhere, and give it its name once all of it is on the disk."""
        draft = self._scratch / "draft"
        try:
            draft.mkdir(parents=True)
            write(draft)
            (draft / _STATE).write_bytes(dumps({"format_version": FORMAT_VERSION, **state}))
            for path in [*draft.rglob("*"), draft]:
                _flush(path)
            self._remove(folder)
            draft.rename(folder)
            _flush(folder.parent)
        except RuntimeError:
            if shutil.disk_usage(self.path).free < 2**20:  # torch says only "iostream error".
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from None
            raise
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _remove(self, path: Path) -> None:
        """Moved away first, so that half of a folder never stands under its name."""
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(old := self._scratch / "old", ignore_errors=True)
            self._scratch.mkdir(exist_ok=True)
            shutil.rmtree(path.rename(old))
        else:
            path.unlink(missing_ok=True)

    def _replace(self, path: Path, data: bytes) -> None:
        draft = path.with_name(f".{path.name}.draft")
        draft.write_bytes(data)
        draft.replace(path)


def _lines(rows: Iterable[Json]) -> bytes:
    return b"".join(dumps(row) + b"\n" for row in rows)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
