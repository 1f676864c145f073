"""A review's files. A kill at any moment leaves them in a state that the same command can continue."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ng_core.atomic import draft_of
from ng_core.jsontext import Json, dumps
from ng_core.locks import try_lock
from ng_core.protocol.errors import UsageError
from rollmesh.collect.writing import replace_file, writing
from rollmesh.results.names import stem_of
from rollmesh.results.rows import parse
from rollmesh.review.source import EPISODES, Source

FORMAT_VERSION = 1
# The field of a reviewed rollout that says which saved one it is.
KEY = "_ng_review_key"
ELSEWHERE = "choose another +review_name or +output_jsonl_fpath"
_REVIEWS = "reviews"


@dataclass(frozen=True)
class ReviewPaths:
    rollouts: Path
    record: Path
    metrics: Path
    failures: Path
    logs: Path

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        names = ("rollouts.jsonl", "review.json", "metrics.jsonl", "failures.jsonl", "logs")
        return cls(*(folder / name for name in names))

    @classmethod
    def beside(cls, rollouts: Path) -> Self:
        if rollouts.suffix in (".gz", ".csv", ".parquet") or not rollouts.name:
            raise UsageError(f"output_jsonl_fpath: {rollouts} must name a plain JSONL file, such as review.jsonl")
        endings = ("_review.json", "_metrics.jsonl", "_failures.jsonl", "_logs")
        return cls(rollouts, *(rollouts.with_name(stem_of(rollouts) + ending) for ending in endings))

    @classmethod
    def of_saved(cls, path: Path) -> Self | None:
        """Find the review that has this folder, or this file of rollouts."""
        if path.is_dir():
            candidates = [cls.in_folder(path)]
        else:
            candidates = [cls.beside(path), cls.in_folder(path.parent)] if path.suffix == ".jsonl" else []
        return next(
            (one for one in candidates if one.record.is_file() and path in (one.rollouts, one.record.parent)), None
        )

    @classmethod
    def choose(cls, source: Source, name: str, output: Path | None) -> Self:
        run = source.run_folder
        if output:
            if run and output.resolve().is_relative_to((run / EPISODES).resolve()):
                raise UsageError(f"{run / EPISODES} is the trainer's; choose another +output_jsonl_fpath")
            if output.resolve() == source.path.resolve():
                raise UsageError(f"the output would overwrite {source.path}; choose another +output_jsonl_fpath")
            return cls.beside(output.absolute())
        if source.path == run:
            return cls.in_folder(source.path / _REVIEWS / name)
        folder = run / _REVIEWS if run else source.path.parent
        return cls.beside(folder / f"{stem_of(source.path)}_{name}.jsonl")

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.rollouts, self.record, self.metrics, self.failures)

    @property
    def outputs(self) -> list[Path]:
        return [*self.files, *map(draft_of, self.files), self.logs]

    def saved_record(self) -> Json | None:
        """Return None if there is no review here yet, and refuse files that no review wrote."""
        try:
            record = parse(self.record.read_bytes()) or {}
        except OSError:
            record = {}
        version = record.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UsageError(f"{self.record} has format_version {version}, from a newer Rollmesh; upgrade to open it")
        if version and "kind" in record and isinstance(record.get("fingerprint"), dict):
            return record
        for path in filter(os.path.lexists, self.files):
            raise UsageError(f"{path} exists, and no review's record says that we wrote it. Move it, or {ELSEWHERE}")
        return None


class ReviewFiles:
    """Entering takes the lock. Reviewed rollouts are appended, and put in order at the end."""

    def __init__(self, paths: ReviewPaths) -> None:
        self.paths = paths
        # Where each reviewed rollout's line starts, by its key.
        self.offsets: dict[str, int] = {}
        # Where the last whole line ends.
        self._size = 0

    def __enter__(self) -> Self:
        self.paths.saved_record()
        try:
            self.paths.logs.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.paths.logs / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UsageError(f"can't write {self.paths.rollouts}: {error.strerror}; {ELSEWHERE}") from None
        if not try_lock(self._lock):
            os.close(self._lock)
            raise UsageError(f"another review is writing {self.paths.rollouts}")
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._lock)

    def index(self) -> None:
        """Find what is reviewed already. A last line that a kill has cut short does not count."""
        if not self.paths.rollouts.exists():
            return
        with self.paths.rollouts.open("rb") as file:
            for number, line in enumerate(file, 1):
                key = (parse(line) or {}).get(KEY)
                if not line.endswith(b"\n"):
                    return
                if isinstance(key, str):
                    self.offsets[key] = self._size
                elif line.strip():
                    fix = "Delete that line and run the same command again"
                    raise UsageError(f"{self.paths.rollouts}: line {number} is no reviewed rollout. {fix}")
                self._size += len(line)

    def forget(self) -> None:
        """Start afresh. Nothing is deleted before `begin`."""
        self.offsets = {}
        self._size = 0

    def begin(self, record: Json) -> None:
        with writing(self.paths.rollouts):
            # Old lines never stand under a new record, and no file stands without a record.
            if self.paths.rollouts.exists():
                os.truncate(self.paths.rollouts, self._size)
            if not self.offsets:
                self.paths.metrics.unlink(missing_ok=True)
            self.save_record(record)
            self.paths.rollouts.touch()

    def add(self, row: Json) -> None:
        line = dumps(row) + b"\n"
        with writing(self.paths.rollouts), self.paths.rollouts.open("r+b") as file:
            # This also writes over what a full disk has left of a line.
            file.seek(self._size)
            file.write(line)
        self.offsets[row[KEY]] = self._size
        self._size += len(line)

    def rows(self, keys: Iterable[str]) -> Iterator[Json]:
        """Yield those of these rollouts that are reviewed."""
        return filter(None, map(parse, self._lines(keys)))

    def save_record(self, record: Json) -> None:
        replace_file(self.paths.record, [json.dumps(record, indent=2).encode(), b"\n"])

    def finish(self, keys: Iterable[str], metrics: list[Json], failures: list[Json]) -> None:
        """Leave only these rollouts, in this order. Nothing can be added or read afterwards."""
        replace_file(self.paths.rollouts, self._lines(keys))
        replace_file(self.paths.metrics, (dumps(row) + b"\n" for row in metrics))
        replace_file(self.paths.failures, (dumps(row) + b"\n" for row in failures))

    def _lines(self, keys: Iterable[str]) -> Iterator[bytes]:
        with self.paths.rollouts.open("rb") as file:
            for key in filter(self.offsets.__contains__, keys):
                file.seek(self.offsets[key])
                yield file.readline()
