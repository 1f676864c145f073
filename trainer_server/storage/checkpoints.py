"""A run's checkpoints and its `final/` model: writing them whole, pruning them, and choosing the one to resume."""

import errno
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError
from trainer_server.storage.folder_lock import FolderLock
from trainer_server.storage.names import set_aside, steps_by_path
from trainer_server.storage.remote import Disposable
from trainer_server.storage.saved_model import SavedModel, flush

_CHECKPOINT = re.compile(r"step_([0-9]+)")
ELSEWHERE = "choose another +output_dir or +trial_name."
_START_AGAIN = f"Pass +overwrite=true to discard it and start again, or {ELSEWHERE}"


def checkpoints_in(run_folder: Path) -> list[Path]:
    """They are listed oldest first. One gets its name only when it is whole."""
    return list(steps_by_path(run_folder / "checkpoints", _CHECKPOINT))


def resumable_state(checkpoint: Path) -> Json | None:
    state = SavedModel(checkpoint).state()
    return state if state and state.keys() >= {"id", "data", "fingerprint"} else None


class Checkpointer:
    def __init__(self, lock: FolderLock) -> None:
        self._lock = lock
        self.final = lock.folder / "final"
        self._checkpoints = lock.folder / "checkpoints"
        self._scratch = lock.folder / ".rollmesh_scratch"

    def checkpoints(self) -> list[Path]:
        return [] if self._lock.has_moved else checkpoints_in(self._lock.folder)

    def steps(self) -> list[int]:
        return list(steps_by_path(self._checkpoints, _CHECKPOINT).values())

    def path_of(self, step: int) -> Path:
        return self._checkpoints / f"step_{step}"

    def saved_state(self, fingerprint: Fingerprint) -> Json | None:
        """Return the newest checkpoint's state, if this run may continue it; None if there is nothing to lose."""
        if not (checkpoints := self.checkpoints()):
            if self.final.exists():
                raise UsageError(f"{self.final} exists, but there is no checkpoint to resume from. {_START_AGAIN}")
            return None
        if not (state := resumable_state(checkpoints[-1])):
            raise self._damaged("its state can't be read")
        if reasons := fingerprint.changes_from(state["fingerprint"]):
            listed = "".join(f"\n  {reason}" for reason in reasons)
            raise UsageError(f"{self._lock.folder} holds a run that this one can't continue:{listed}\n{_START_AGAIN}")
        return state

    def verified_checkpoint(self) -> Path:
        """Return the newest one, after reading all of it."""
        newest = self.checkpoints()[-1]
        if damage := SavedModel(newest).damage():
            raise self._damaged(damage)
        return newest

    def would_replace(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to(ours.resolve()) for ours in (*self.checkpoints(), self.final))

    def save_checkpoint(self, state: Json, write: Callable[[Path], None]) -> None:
        self._write_whole(self.path_of(state["step"]), state, write)

    def prune(self, keep_last: int, best_step: int | None) -> None:
        self._lock.stop_if_moved()
        linked = {path.resolve() for path in self._checkpoints.iterdir() if path.is_symlink()}
        if best_step is not None:
            linked.add(self.path_of(best_step).resolve())
        for old in map(SavedModel, self.checkpoints()[:-keep_last]):
            # Without checksums, this run may have gone on from a damaged one, and the one before is all that is left.
            if old.has_checksums() and old.holds_only_our_files() and old.path.resolve() not in linked:
                self._discard(old.path)
        self.clear_scratch()

    def save_final(self, step: int, write: Callable[[Path], None]) -> None:
        self._write_whole(self.final, {"step": step}, write)

    def final_step(self) -> int | None:
        state = SavedModel(self.final).state()
        return int(state["step"]) if state else None

    def discard_all(self) -> None:
        for folder in (*self.checkpoints(), self.final):
            self._discard(folder)

    def clear_scratch(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _damaged(self, damage: str) -> UsageError:
        *earlier, newest = self.checkpoints()
        if not earlier:
            return UsageError(f"{newest} is damaged: {damage}. There is no earlier checkpoint. {_START_AGAIN}")
        return UsageError(f"{newest} is damaged: {damage}. Move it away to resume from the one before, {earlier[-1]}")

    def _write_whole(self, folder: Path, state: Json, write: Callable[[Path], None]) -> None:
        """Fill a folder elsewhere, and give it its name once all of it is on the disk."""
        self._lock.stop_if_moved()
        draft = self._scratch / "draft"
        try:
            draft.mkdir(parents=True)
            write(draft)
            SavedModel(draft).seal(state)
            self._lock.stop_if_moved()
            self._discard(folder)
            folder.parent.mkdir(exist_ok=True)
            draft.rename(folder)
            flush(folder.parent)
        except RuntimeError:
            if shutil.disk_usage(self._lock.folder).free < 2**20:  # torch says only "iostream error".
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from None
            raise
        finally:
            if not self._lock.has_moved:
                self.clear_scratch()

    def _discard(self, folder: Path) -> None:
        """Free a saved model's name. It is moved away first, so that half of a folder never stands under that."""
        if SavedModel(folder).holds_only_our_files():
            old = self._scratch / "old"
            shutil.rmtree(old, ignore_errors=True)
            self._scratch.mkdir(exist_ok=True)
            Disposable(self._lock.folder).add_those_of(folder.rename(old))
            shutil.rmtree(old)
        elif os.path.lexists(folder):
            set_aside(folder)
