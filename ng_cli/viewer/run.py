"""The files of one run, a collector's or a trainer's, followed while they are written."""

import asyncio
import contextlib
import shlex
import time
from pathlib import Path

from ng_cli.viewer.index import Entry, Index, part_of
from ng_cli.viewer.records import Curves, bytes_of, curves_of, object_in, rows_in
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError, did_you_mean
from rollmesh.results.names import stem_of
from rollmesh.results.rows import BOM, parse
from rollmesh.review.files import ReviewPaths

_LINES_NAMED = 5


class Run:
    """Its files need not exist yet. `path` is a training run's folder, or a file of rollouts."""

    def __init__(self, path: Path, max_row_bytes: int, *, training: bool) -> None:
        self.path = path
        self._max_row_bytes = max_row_bytes
        self.training = training
        self.folder = path if training else path.parent
        self._failures = self._beside("failures.jsonl")
        self._record = self._beside("run.json")
        self._metrics = self._beside("metrics.jsonl" if training else "metrics.json")
        # A file from a trainer's `episodes/` has its figures in the metrics of its run.
        self.part = "" if training else part_of(path.resolve())
        if self.part:
            self._metrics = path.resolve().parent.parent / "metrics.jsonl"
        self.files: dict[Path, Index] = {}
        # By their names.
        self.reviews: dict[str, Review] = {}
        self.record: Json = {}
        # It changes whenever anything that is shown does, and with a restart of the viewer.
        self.version = time.time_ns() // 10**6
        self.caught_up = False
        self._stamp: object = None
        self._listed: tuple[int, list[Entry]] = (self.version, [])
        self._curves: Curves | None = None
        self._id = ""

    async def refresh(self) -> None:
        known = self.files
        self.files = {p: known.get(p) or Index(p, part, self._max_row_bytes) for p, part in self._parts().items()}
        self.reviews = {
            name: self.reviews.get(name) or Review(paths, self._max_row_bytes)
            for name, paths in self._review_paths().items()
        }
        self._read_records()
        for file in self.files.values():
            for _ in file.update():
                self.version += 1
                await asyncio.sleep(0)
        for review in self.reviews.values():
            before = review.version
            await review.refresh()
            self.version += review.version != before
        self.version += not self.caught_up
        self.caught_up = True

    def entries(self) -> list[Entry]:
        if self._listed[0] != self.version:
            listed = [entry for path, file in self.files.items() if path != self._failures for entry in file.entries]
            failures = self.files[self._failures].entries if self._failures in self.files else []
            if failures and not self.training:
                # Until a collector ends, this file also has the failures that a later try has made good.
                standing = {(e.task, -e.line if e.sample is None else e.sample): e for e in failures}
                for entry in listed:
                    standing.pop((entry.task, entry.sample or 0), None)
                failures = list(standing.values())
            self._listed = (self.version, listed + failures)
        return self._listed[1]

    def state(self) -> Json:
        files = [file for run in (self, *self.reviews.values()) for file in run.files.values()]
        share = sum(file.offset for file in files) / (sum(file.size for file in files) or 1)
        return {
            "path": str(self.path),
            "training": self.training,
            "version": self.version,
            "read": 1 if self.caught_up else min(0.99, share),
            "unfinished_line": any(file.unfinished for file in files),
            "problems": [problem for file in files for problem in self._problems_of(file)],
            "metrics": object_in(self._metrics) if self._metrics.suffix == ".json" else {},
        }

    def curves(self) -> Curves:
        """Return the metrics of the training run that these rollouts are from."""
        if self._curves is None:
            self._curves = curves_of(rows_in(self._metrics) if self.training or self.part else [])
        return self._curves

    def id(self) -> str:
        """Return the id that a training run's checkpoints have, or nothing."""
        if self.training and not self._id:
            states = map(object_in, self.path.glob("checkpoints/step_*/trainer_state.json"))
            self._id = next((str(state["id"]) for state in states if "id" in state), "")
        return self._id

    def written_config(self) -> bytes:
        """Only a training run has its config in a file of its own."""
        return bytes_of(self.path / "run_config.yaml") if self.training else b""

    def provenance(self) -> Json:
        found = object_in(self.path / "provenance.json") if self.training else self.record.get("provenance")
        return found if isinstance(found, dict) else {}

    def _read_records(self) -> None:
        stamp: list[object] = [len(self.files), list(self.reviews)]
        for path in (self._metrics, self._record):
            with contextlib.suppress(OSError):
                status = path.stat()
                stamp.append((status.st_mtime_ns, status.st_size))
        if stamp != self._stamp:
            self._stamp = stamp
            self.version += 1
            self.record = object_in(self._record)
            self._curves = None
            self._id = ""

    def _problems_of(self, file: Index) -> list[str]:
        problems = [f"can't read {file.path}: {file.error}"] if file.error else []
        if bad := file.bad_lines:
            more = f", ... ({len(bad)} in all)" if len(bad) > _LINES_NAMED else ""
            named = ", ".join(map(str, bad[:_LINES_NAMED])) + more
            why = f"not a JSON object in UTF-8, or over {self._max_row_bytes} bytes"
            problems.append(f"{file.path}: left out line{'s' * (len(bad) > 1)} {named}: {why}")
        return problems

    def _beside(self, name: str) -> Path:
        return self.folder / (name if self.training else f"{stem_of(self.path)}_{name}")

    def _parts(self) -> dict[Path, str]:
        if not self.training:
            return {self.path: self.part, self._failures: ""}
        found = [(path, part) for path in self.path.glob("episodes/*.jsonl") if (part := part_of(path))]
        found.sort(key=lambda item: (int(item[1].partition("_")[2]), item[1]))
        return dict(found) | {self._failures: "failures"}

    def _review_paths(self) -> dict[str, ReviewPaths]:
        """A review of the whole run has a folder, and one of a single step has files that share a name."""
        if not self.training:
            return {}
        folder = self.path / "reviews"
        found = {}
        for record in sorted(folder.glob("*_review.json")):
            name = record.name.removesuffix("_review.json")
            found[name] = ReviewPaths.beside(folder / f"{name}.jsonl")
        whole = sorted(record.parent for record in folder.glob("*/review.json"))
        return found | {review.name: ReviewPaths.in_folder(review) for review in whole}


class Review(Run):
    """The rollouts that `ng_reverify` or `ng_audit` has looked at, each with its step and the outcome."""

    def __init__(self, paths: ReviewPaths, max_row_bytes: int) -> None:
        super().__init__(paths.rollouts, max_row_bytes, training=False)
        self._record = paths.record
        self._metrics = paths.metrics

    def metric_rows(self) -> list[Json]:
        return list(rows_in(self._metrics))

    def _parts(self) -> dict[Path, str]:
        return {self.path: "reviewed"}


def open_run(path: Path, max_row_bytes: int) -> Run:
    """Raise UsageError unless there is a run or a review at this path."""
    try:
        if review := ReviewPaths.of_saved(path):
            return Review(review, max_row_bytes)
        if path.is_dir() and not _is_training_folder(path) and (path / "rollouts.jsonl").is_file():
            path /= "rollouts.jsonl"
        _check(path)
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    return Run(path, max_row_bytes, training=path.is_dir())


def _is_training_folder(path: Path) -> bool:
    return any((path / name).exists() for name in ("run.json", "run_config.yaml", "metrics.jsonl", "episodes"))


def _check(path: Path) -> None:
    if path.is_dir():
        if not _is_training_folder(path):
            runs = [
                *path.glob("*.jsonl"),
                *(record.parent for n in (1, 2) for record in path.glob("*/" * n + "run.json")),
            ]
            named = [run for run in sorted(runs) if not run.stem.endswith("_failures")][:20]
            listed = "".join(f"\n  {shlex.join(['ng_view', str(run)])}" for run in named)
            raise UsageError(f"{path} is no training folder. Name one, or a rollouts file{':' * bool(listed)}{listed}")
    elif not path.exists():
        raise UsageError(f"{path} does not exist" + did_you_mean(str(path), map(str, path.parent.glob("*.jsonl"))))
    elif not path.is_file():
        raise UsageError(f"{path} is no plain file; save it as one first")
    else:
        with path.open("rb") as file:
            start = file.read(1 << 16).removeprefix(BOM).lstrip()
        lines = start.split(b"\n")
        # One line that is not whole yet may still become a row.
        begun = len(lines) == 1 and start[:2] in (b"", b"{", b'{"') and b"}\r{" not in start
        if b"\0" in start[:4] or not (begun or any(map(parse, lines))):
            raise UsageError(f"{path} is not a rollouts file, which is uncompressed UTF-8 with one JSON object a line")
