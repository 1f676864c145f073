"""`sweep.json`, which lists a sweep's runs and how far each has come."""

import json
import os
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from ng_core.atomic import atomic_write
from ng_core.jsontext import Json, loads
from ng_core.locks import is_open_as, try_lock
from ng_core.protocol.errors import ResumableError, RunError, UsageError

FORMAT_VERSION = 1
RECORD = "sweep.json"


class SweepRun(BaseModel):
    """This is one run of a sweep."""

    name: str
    # A training run's folder or a rollouts file, relative to the sweep's folder.
    path: str
    overrides: Json
    status: Literal["pending", "running", "stopped", "failed", "done"] = "pending"
    error: str | None = None
    # Its closing figures, under the names that its own metrics have.
    metrics: Json = Field(default_factory=dict)


def saved_runs(folder: Path) -> list[SweepRun]:
    file = folder / RECORD
    try:
        record = loads(file.read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{file} is from a newer Rollmesh; upgrade to read it")
        return [SweepRun.model_validate(run) for run in record["runs"]]
    except OSError as error:
        raise UsageError(f"can't read {file}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError):
        raise UsageError(f"{file} is not as a sweep writes it. Move it, or choose another +output_dir") from None


class SweepRecord:
    """One sweep at a time writes it. Runs of an earlier sweep in the folder stay listed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock_file = folder / ".sweep.lock"
        self.runs: dict[str, SweepRun] = {}

    def __enter__(self) -> Self:
        if (self._folder / "run.json").exists():
            raise UsageError(f"{self._folder} holds a training run; give the sweep an +output_dir of its own")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self._lock_file, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UsageError(f"can't write in {self._folder}: {error.strerror}") from None
        try:
            if not try_lock(self._lock):
                raise UsageError(f"another sweep is writing in {self._folder}")
            if (self._folder / RECORD).exists():
                self.runs = {run.name: run for run in saved_runs(self._folder)}
        except UsageError:
            os.close(self._lock)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._lock)

    def save(self) -> None:
        if not is_open_as(self._lock_file, self._lock):
            raise RunError(f"{self._folder} has been moved or deleted. To go on, name its new place with +output_dir")
        record = {"format_version": FORMAT_VERSION, "runs": [run.model_dump() for run in self.runs.values()]}
        try:
            with atomic_write(self._folder / RECORD) as file:
                file.write(json.dumps(record, indent=2).encode() + b"\n")
        except OSError as error:
            raise ResumableError(f"can't write {self._folder / RECORD}: {error.strerror}") from None
