"""The runs that the page shows, each under a letter. A sweep's folder stands for all of its runs."""

import asyncio
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase

from ng_cli.viewer.run import Review, Run, open_run
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError
from rollmesh.results.rows import at, number
from rollmesh.sweeping.record import RECORD, SweepRun, saved_runs


@dataclass
class OpenRun:
    key: str
    name: str
    run: Run
    # What its sweep says of it, if it is from one.
    swept: SweepRun | None = None

    def reviews(self) -> dict[str, Review]:
        """Return them by their keys. A review that was opened by its own path is its only one."""
        if isinstance(self.run, Review):
            return {self.key: self.run}
        return {f"{self.key}/{name}": review for name, review in self.run.reviews.items()}


class OpenRuns:
    def __init__(self, paths: list[Path], max_row_bytes: int) -> None:
        self._max_row_bytes = max_row_bytes
        self._by_key: dict[str, OpenRun] = {}
        # For each sweep's folder, its runs by their names.
        self._sweeps: dict[Path, dict[str, OpenRun]] = {}
        self._sweep_problems: dict[Path, str] = {}
        self._names_sweeps = len(paths) > 1
        for path in paths:
            folder = path.parent if path.name == RECORD else path
            if os.path.isfile(folder / RECORD):
                self._read_sweep(folder)
            else:
                self._add(str(path), open_run(path, max_row_bytes))
        if not self._by_key:
            raise UsageError(f"{paths[0]} is a sweep without any run")

    def __iter__(self) -> Iterator[OpenRun]:
        return iter(list(self._by_key.values()))

    async def refresh(self) -> None:
        self._sweep_problems = {}
        for folder in self._sweeps:
            try:
                self._read_sweep(folder)
            except UsageError as error:
                self._sweep_problems[folder] = str(error)
        await asyncio.gather(*(opened.run.refresh() for opened in self))

    def run(self, key: str) -> Run:
        """A review's key is its run's, a slash, and its name."""
        letter, _, review = key.partition("/")
        if letter not in self._by_key:
            raise MeshError(ErrorType.NOT_FOUND, f"there is no run '{letter}'; give ng_view a path for each run")
        run = self._by_key[letter].run
        if review and review not in run.reviews:
            raise MeshError(ErrorType.NOT_FOUND, f"{run.path} has no review '{review}'")
        return run.reviews[review] if review else run

    def states(self) -> list[Json]:
        states = [self._state_of(opened) for opened in self]
        states[0]["problems"] += self._sweep_problems.values()
        return states

    def _state_of(self, opened: OpenRun) -> Json:
        return opened.run.state() | {
            "key": opened.key,
            "name": opened.name,
            "status": opened.swept and opened.swept.status,
            "error": opened.swept and opened.swept.error,
            "reviews": len(opened.reviews()),
            "parent": self._parent_of(opened.run),
            "best": _best_of(opened.run),
        }

    def _parent_of(self, run: Run) -> Json | None:
        """Its `key` is None unless the parent is open too."""
        parent = run.record.get("parent", {})
        if (step := number(at(parent, "step"))) is None:
            return None
        path = str(at(parent, "path"))
        key = next((opened.key for opened in self if _is_parent(opened.run, parent)), None)
        return {"key": key, "path": path, "step": step}

    def _read_sweep(self, folder: Path) -> None:
        known = self._sweeps.setdefault(folder, {})
        for swept in saved_runs(folder):
            if swept.name not in known:
                run = Run(folder / swept.path, self._max_row_bytes, training=not swept.path.endswith(".jsonl"))
                known[swept.name] = self._add(str(folder / swept.name) if self._names_sweeps else swept.name, run)
            opened = known[swept.name]
            opened.run.version += opened.swept != swept
            opened.swept = swept

    def _add(self, name: str, run: Run) -> OpenRun:
        key = _letters(len(self._by_key))
        self._by_key[key] = OpenRun(key, name, run)
        return self._by_key[key]


def _is_parent(candidate: Run, parent: Json) -> bool:
    """Its id survives a move of its folder, but only checkpoints have that."""
    if run_id := candidate.id():
        return run_id == parent.get("id")
    return candidate.training and Path(str(parent.get("path"))).parent.parent == candidate.path.resolve()


def _best_of(run: Run) -> Json | None:
    best = run.record.get("best")
    if (step := number(at(best, "step"))) is None:
        return None
    return {"step": step, "metric": str(at(best, "metric")), "value": number(at(best, "value"))}


def _letters(place: int) -> str:
    """They go as a spreadsheet's columns do: a to z, and then aa."""
    rounds, letter = divmod(place, len(ascii_lowercase))
    return (_letters(rounds - 1) if rounds else "") + ascii_lowercase[letter]
