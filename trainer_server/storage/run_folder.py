"""A run's files. A kill at any moment leaves them in a state that the next start can continue.

It deletes and replaces only what a run has written, and only while the folder is still this run's.
"""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from ng_core.atomic import atomic_write
from ng_core.jsontext import Json, dumps, loads
from ng_core.protocol.errors import UsageError
from trainer_server.best import Best, is_validation
from trainer_server.storage.checkpoints import ELSEWHERE, Checkpointer
from trainer_server.storage.episodes import EpisodeFiles
from trainer_server.storage.folder_lock import FolderLock
from trainer_server.storage.jsonl import append_row, read_rows, write_rows
from trainer_server.storage.names import set_aside
from trainer_server.storage.saved_model import FORMAT_VERSION, SavedModel

logger = logging.getLogger(__name__)
# The first validation is that of step 0.
_BEFORE_ANY_STEP = -1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.sync = path / ".rollmesh_sync"
        self._record = path / "run.json"
        self._best_link = path / "best"
        self._metrics = path / "metrics.jsonl"
        self._failures = path / "failures.jsonl"
        self._warm_start = path / "warm_start.jsonl"
        self.lock = FolderLock(path)
        self.checkpointer = Checkpointer(self.lock)
        self.episodes = EpisodeFiles(self.lock, self._metrics)
        # Those of `metrics.jsonl`.
        self.rows: list[Json] = []
        self._refuse_foreign_files()

    def checkpoints(self) -> list[Path]:
        return self.checkpointer.checkpoints()

    def begin(self, step: int | None, fingerprint: Json, position: Json | None, parent: Json | None = None) -> None:
        """Start afresh, or drop what was written after the checkpoint of this step, whose data `position` is given."""
        self.lock.stop_if_moved()
        self.checkpointer.clear_scratch()
        best = self._saved_record().get("best")
        if step is None:
            self._unlink_best()
            best = None
            # The checkpoints go first, so that they never outlive the rest.
            self.checkpointer.discard_all()
            self._failures.unlink(missing_ok=True)
            self._warm_start.unlink(missing_ok=True)
        record = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint, "parent": parent, "best": best}
        self._write_record(record)
        last_step = _BEFORE_ANY_STEP if step is None else step
        self.episodes.write_index()
        self.rows = self.saved_rows(last_step)
        write_rows(self._metrics, self.rows)
        if self._failures.exists():
            write_rows(self._failures, self._counted_failures(last_step, position or {}))
        self.episodes.drop_after(last_step)

    def mark_best(self, best: Best | None) -> None:
        """Name it in the record, and link to its checkpoint."""
        self.lock.stop_if_moved()
        record = self._saved_record()
        entry = asdict(best) if best else None
        if entry != record.get("best"):
            self._unlink_best()
            self._write_record(record | {"best": entry})
        if not best or self._is_linked_to(best.step):
            return
        if os.path.lexists(self._best_link):
            set_aside(self._best_link)
        try:
            self._best_link.symlink_to(self._link_target(best.step), target_is_directory=True)
        except OSError as error:  # Not every file system has links.
            logger.warning("can't link %s to the best checkpoint, which run.json names: %s", self._best_link, error)

    def saved_rows(self, last_step: int) -> list[Json]:
        return [row for row in read_rows(self._metrics) if row["step"] <= last_step]

    def add_warm_start_row(self, row: Json) -> None:
        self.lock.stop_if_moved()
        append_row(self._warm_start, row)

    def add_row(self, row: Json) -> None:
        self.lock.stop_if_moved()
        append_row(self._metrics, row)
        self.rows.append(row)

    def add_failure(self, failure: Json) -> None:
        self.lock.stop_if_moved()
        append_row(self._failures, failure)

    def close(self) -> None:
        if not self.lock.has_moved:
            shutil.rmtree(self.sync, ignore_errors=True)
        self.lock.close()

    def _saved_record(self) -> Json:
        """It is empty if there is none that we wrote."""
        with contextlib.suppress(OSError, ValueError, AttributeError):
            record: Json = loads(self._record.read_bytes())
            if record.keys() >= {"format_version", "fingerprint"}:
                return record
        return {}

    def _write_record(self, record: Json) -> None:
        with atomic_write(self._record) as file:
            file.write(dumps({name: value for name, value in record.items() if value is not None}))

    def _link_target(self, step: int) -> Path:
        return self.checkpointer.path_of(step).relative_to(self.path)

    def _is_linked_to(self, step: int) -> bool:
        return self._best_link.is_symlink() and self._best_link.readlink() == self._link_target(step)

    def _unlink_best(self) -> None:
        """A link that leads elsewhere than the record says is the user's."""
        recorded = self._saved_record().get("best")
        if recorded and self._is_linked_to(recorded["step"]):
            self._best_link.unlink()

    def _refuse_foreign_files(self) -> None:
        if self._saved_record():
            return
        if any(SavedModel(checkpoint).state() for checkpoint in self.checkpoints()):
            return
        of_launcher = (self.path / "run_config.yaml", self.path / "provenance.json")
        files = (self._record, self._metrics, self._failures, self._warm_start, *of_launcher, self.checkpointer.final)
        for path in (*files, *self.checkpoints(), *self.episodes.steps()):
            if os.path.lexists(path):
                raise UsageError(f"{path} exists, and no run's record says that we wrote it. Move it, or {ELSEWHERE}")

    def _counted_failures(self, step: int, position: Json) -> Iterator[Json]:
        """Yield those that a row up to this step has counted. The rollouts of the others will be made again."""
        validated = {row["step"] for row in self.rows if is_validation(row)}
        still_open = position.get("open", [])
        for failure in read_rows(self._failures):
            if failure.get("validation"):
                if failure["step"] in validated:
                    yield failure
            elif failure["step"] < step and [failure.get("draw"), failure.get("source")] not in still_open:
                yield failure
