"""A run's files. A kill at any moment leaves them in a state that the next start can continue.

It deletes and replaces only what a run has written, and only while the folder is still this run's.
"""

import contextlib
import errno
import itertools
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ng_core.digests import file_digests
from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json, dumps, loads
from ng_core.locks import is_open_as, try_lock
from ng_core.protocol.errors import RunError, UsageError
from trainer_server.saved_model import FORMAT_VERSION, SavedModel, flush

logger = logging.getLogger(__name__)
_CHECKPOINT = re.compile(r"step_([0-9]+)")
_EPISODES = re.compile(r"(?:step|validation)_([0-9]+)\.jsonl")
_ELSEWHERE = "choose another +output_dir or +trial_name."
_START_AGAIN = f"Pass +overwrite=true to discard it and start again, or {_ELSEWHERE}"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.final, self.sync, self._checkpoints = path / "final", path / ".rollmesh_sync", path / "checkpoints"
        self._metrics, self._failures = path / "metrics.jsonl", path / "failures.jsonl"
        self._episodes, self._record, self._scratch = path / "episodes", path / "run.json", path / ".rollmesh_scratch"
        # It lists the files that we wrote in `episodes/`, with their checksums.
        self._episode_list = path / ".rollmesh_episodes.jsonl"
        self.rows: list[Json] = []
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UsageError(f"can't write in {path}: {error.strerror}") from None
        if not try_lock(self._lock):
            raise UsageError(f"another trainer is writing in {path}")
        self._refuse_foreign_files()

    @property
    def has_moved(self) -> bool:
        return not is_open_as(self.path / ".lock", self._lock)

    def stop_if_moved(self) -> None:
        if self.has_moved:
            fix = "To go on from its last checkpoint, name its new place with +output_dir"
            raise RunError(f"the run's folder, {self.path}, has been moved or deleted. {fix}")

    def checkpoints(self) -> list[Path]:
        """Oldest first. One gets its name only when it is whole."""
        return [] if self.has_moved else list(_numbered(self._checkpoints, _CHECKPOINT))

    def saved_state(self, fingerprint: Fingerprint) -> Json | None:
        """The state of the newest checkpoint, if this run may continue it; None if there is nothing to lose."""
        if not (checkpoints := self.checkpoints()):
            if self.final.exists():
                raise UsageError(f"{self.final} exists, but there is no checkpoint to resume from. {_START_AGAIN}")
            return None
        state = SavedModel(checkpoints[-1]).state()
        if not (state and state.keys() >= {"id", "data", "fingerprint"}):
            raise self._damaged("its state can't be read")
        if reasons := fingerprint.changes_from(state["fingerprint"]):
            listed = "".join(f"\n  {reason}" for reason in reasons)
            raise UsageError(f"{self.path} holds a run that this one can't continue:{listed}\n{_START_AGAIN}")
        return state

    def verified_checkpoint(self) -> Path:
        """The newest one. This reads all of it."""
        newest = self.checkpoints()[-1]
        if damage := SavedModel(newest).damage():
            raise self._damaged(damage)
        return newest

    def would_replace(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to(ours.resolve()) for ours in (*self.checkpoints(), self.final))

    def begin(self, step: int | None, fingerprint: Json, position: Json | None) -> None:
        """Start afresh, or drop what was written after the checkpoint of this step, whose data `position` is given."""
        self.stop_if_moved()
        shutil.rmtree(self._scratch, ignore_errors=True)
        if step is None:
            # The checkpoints go first, so that they never outlive the rest.
            for folder in (*self.checkpoints(), self.final):
                self._discard(folder)
            self._failures.unlink(missing_ok=True)
        written = list(self._written_episodes())
        self._replace(self._record, [dumps({"format_version": FORMAT_VERSION, "fingerprint": fingerprint})])
        self._replace(self._episode_list, _lines(written))
        self.rows = [] if step is None else self.saved_rows(step)
        self._replace(self._metrics, _lines(self.rows))
        if step is not None and self._failures.exists():
            self._replace(self._failures, _lines(self._counted_failures(step, position or {})))
        for path, number in _numbered(self._episodes, _EPISODES).items():
            if step is None or number > step:
                self._discard_episodes(path, written)
        self._replace(self._episode_list, _lines(row for row in written if step is not None and row["step"] <= step))

    def saved_rows(self, last_step: int) -> list[Json]:
        return [row for row in _rows_in(self._metrics) if row["step"] <= last_step]

    def add_row(self, row: Json) -> None:
        self._append(self._metrics, row)
        self.rows.append(row)

    def add_failure(self, failure: Json) -> None:
        self._append(self._failures, failure)

    def save_episodes(self, name: str, rows: Iterable[Json]) -> None:
        self.stop_if_moved()
        lines = _lines(rows)
        if first := next(lines, None):
            self._episodes.mkdir(exist_ok=True)
            path = self._episodes / f"{name}.jsonl"
            self._discard_episodes(path, self._written_episodes())
            self._replace(path, itertools.chain([first], lines))
            self._append(self._episode_list, _entry_of(path))

    def save_checkpoint(self, state: Json, write: Callable[[Path], None], keep_last: int) -> None:
        self._write_whole(self._checkpoints / f"step_{state['step']}", state, write)
        linked = {path.resolve() for path in self._checkpoints.iterdir() if path.is_symlink()}
        for old in map(SavedModel, self.checkpoints()[:-keep_last]):
            # Without checksums, this run may have gone on from a damaged one, and the one before is all that is left.
            if old.has_checksums() and old.holds_only_our_files() and old.path.resolve() not in linked:
                self._discard(old.path)

    def save_final(self, step: int, write: Callable[[Path], None]) -> None:
        self._write_whole(self.final, {"step": step}, write)

    def final_step(self) -> int | None:
        state = SavedModel(self.final).state()
        return int(state["step"]) if state else None

    def close(self) -> None:
        if not self.has_moved:
            shutil.rmtree(self.sync, ignore_errors=True)
        os.close(self._lock)

    def _refuse_foreign_files(self) -> None:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if loads(self._record.read_bytes()).keys() >= {"format_version", "fingerprint"}:
                return
        if any(SavedModel(checkpoint).state() for checkpoint in self.checkpoints()):
            return
        files = (self._record, self._metrics, self._failures, self.path / "run_config.yaml", self.final)
        for path in (*files, *self.checkpoints(), *_numbered(self._episodes, _EPISODES)):
            if os.path.lexists(path):
                raise UsageError(f"{path} exists, and no run's record says that we wrote it. Move it, or {_ELSEWHERE}")

    def _damaged(self, damage: str) -> UsageError:
        *earlier, newest = self.checkpoints()
        if not earlier:
            return UsageError(f"{newest} is damaged: {damage}. There is no earlier checkpoint. {_START_AGAIN}")
        return UsageError(f"{newest} is damaged: {damage}. Move it away to resume from the one before, {earlier[-1]}")

    def _counted_failures(self, step: int, position: Json) -> Iterator[Json]:
        """Those that a row up to this step has counted. The rollouts of the others will be made again."""
        validated = {row["step"] for row in self.rows if "val_reward_mean" in row}
        still_open = position.get("open", [])
        for failure in _rows_in(self._failures):
            if failure.get("validation"):
                if failure["step"] in validated:
                    yield failure
            elif failure["step"] < step and [failure.get("draw"), failure.get("source")] not in still_open:
                yield failure

    def _write_whole(self, folder: Path, state: Json, write: Callable[[Path], None]) -> None:
        """Fill a folder elsewhere, and give it its name once all of it is on the disk."""
        self.stop_if_moved()
        draft = self._scratch / "draft"
        try:
            draft.mkdir(parents=True)
            write(draft)
            SavedModel(draft).seal(state)
            self.stop_if_moved()
            self._discard(folder)
            folder.parent.mkdir(exist_ok=True)
            draft.rename(folder)
            flush(folder.parent)
        except RuntimeError:
            if shutil.disk_usage(self.path).free < 2**20:  # torch says only "iostream error".
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from None
            raise
        finally:
            if not self.has_moved:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def _discard(self, folder: Path) -> None:
        """Free a saved model's name. It is moved away first, so that half of a folder never stands under that."""
        if SavedModel(folder).holds_only_our_files():
            shutil.rmtree(old := self._scratch / "old", ignore_errors=True)
            self._scratch.mkdir(exist_ok=True)
            shutil.rmtree(folder.rename(old))
        elif os.path.lexists(folder):
            _set_aside(folder)

    def _written_episodes(self) -> Iterator[Json]:
        if self._episode_list.exists():
            yield from _rows_in(self._episode_list)
            return
        # A run from before that list wrote scored rollouts, for the steps that it has metrics of.
        steps = {row["step"] for row in _rows_in(self._metrics)}
        for path, number in _numbered(self._episodes, _EPISODES).items():
            if number in steps and _starts_with_rollout(path):
                yield _entry_of(path)

    def _discard_episodes(self, path: Path, written: Iterable[Json]) -> None:
        if path.is_file() and not path.is_symlink() and _entry_of(path) in written:
            path.unlink()
        elif os.path.lexists(path):
            _set_aside(path)

    def _append(self, path: Path, row: Json) -> None:
        self.stop_if_moved()
        path.touch()
        size = path.stat().st_size
        try:
            with path.open("ab") as file:
                file.writelines(_lines([row]))
        except OSError:
            os.truncate(path, size)  # Or a resumed run would go on in the middle of a line.
            raise

    def _replace(self, path: Path, chunks: Iterable[bytes]) -> None:
        draft = path.with_name(f".{path.name}.draft")
        with draft.open("wb") as file:
            file.writelines(chunks)
        draft.replace(path)


def _set_aside(path: Path) -> None:
    names = (path.with_stem(f"{path.stem}_kept_{number}") for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    logger.warning("%s holds something that this run did not write, so it is kept as %s", path, kept)


def _entry_of(episodes: Path) -> Json:
    step = int(episodes.stem.rpartition("_")[2])
    return {"step": step, "name": episodes.name, "checksum": file_digests([episodes])[0]}


def _starts_with_rollout(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError), path.open("rb") as file:
        return bool(loads(file.readline()).keys() >= {"reward", "source"})
    return False


def _numbered(folder: Path, pattern: re.Pattern[str]) -> dict[Path, int]:
    """The entries whose whole name fits, with the step in it, lowest first."""
    found = {path: int(match[1]) for path in folder.glob("*") if (match := pattern.fullmatch(path.name))}
    return dict(sorted(found.items(), key=lambda entry: entry[1]))


def _rows_in(path: Path) -> Iterator[Json]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, LookupError, TypeError):  # A kill may have cut the last one.
                if isinstance((row := loads(line))["step"], int):
                    yield row


def _lines(rows: Iterable[Json]) -> Iterator[bytes]:
    return (dumps(row) + b"\n" for row in rows)
