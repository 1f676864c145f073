"""A JSONL file that may still grow, as a few small values for each line. The rows themselves stay on disk."""

import asyncio
import contextlib
import math
import os
import sys
import zlib
from collections.abc import Iterator
from itertools import compress, dropwhile
from pathlib import Path
from typing import BinaryIO, NamedTuple

import orjson

from ng_core.jsontext import Json
from ng_core.protocol.rows import VERDICT_FIELDS, metrics_in
from rollmesh.results.names import EPISODES_FILE
from rollmesh.results.rows import BOM, at, failure_of, matcher, number, output_of, parse, prompt_of

# Requests are answered between slices of work.
_SLICE_BYTES = 1 << 19
_SLICE_ROWS = 500
# These numbers may follow the response too, and are not a verifier's own.
_NOT_OF_THE_VERDICT = frozenset({"reward", "verify_only", "step", "turn_discount"})
_AUDIT_ANSWERS = {"yes": 1.0, "no": 0.0}
# Rows without numeric fields share this.
_NO_NUMBERS: dict[str, float] = {}


class Entry(NamedTuple):
    file: "Index"
    line: int
    offset: int
    size: int
    # In a training run: `step_3` or `validation_0`, then `train` or `validation`, and the source of the task.
    part: str
    split: str
    source: str
    task: int
    sample: int | None
    prompt_hash: int
    agent: str
    outcome: str
    reward: float | None
    termination: str
    failure: str
    tokens: float | None
    calls: int
    seconds: float | None
    # The reward's parts, the verdict's numeric fields, the advantage, and what a review has added.
    numbers: dict[str, float]

    @property
    def id(self) -> str:
        return f"{self.file.path.name}:{self.line}"

    @property
    def group(self) -> str:
        """The samples of one task share this."""
        return f"{self.part}/{self.source}/{self.task}".lstrip("/")

    def read(self) -> Json:
        """Empty if the file has been replaced since it was indexed."""
        with contextlib.suppress(OSError), self.file.path.open("rb") as file:
            return parse(os.pread(file.fileno(), self.size, self.offset)) or {}
        return {}


class Index:
    def __init__(self, path: Path, part: str, max_bytes: int) -> None:
        """`part` is that of all the rows, or `failures` or `reviewed` if each row names its own step."""
        self.path = path
        self._part = part
        self._max_bytes = max_bytes
        self._stamp: tuple[int, ...] = ()
        self.size = 0
        self.error = ""
        self._reset()

    def _reset(self) -> None:
        self.entries: list[Entry] = []
        self.bad_lines: list[int] = []
        # The names of the entries' numbers.
        self.fields: set[str] = set()
        self.offset = self._newlines = 0
        self.unfinished = False
        self._last = (0, zlib.crc32(b""))
        self._unnumbered: dict[int, int] = {}
        self._search = ("", bytearray())

    def update(self) -> Iterator[None]:
        """Index what is new. It yields after each slice, and not at all if nothing has changed."""
        try:
            status = self.path.stat()
            if (stamp := (status.st_ino, status.st_size, status.st_mtime_ns)) == self._stamp:
                return
            with self.path.open("rb", buffering=1 << 16) as file:
                size, checksum = self._last
                appended = stamp[:1] == self._stamp[:1] and status.st_size > self.size
                if not appended or zlib.crc32(os.pread(file.fileno(), size, self.offset - size)) != checksum:
                    self._reset()
                self._stamp = stamp
                self.size = status.st_size
                self.error = ""
                yield from self._read(file)
        except OSError as error:
            reason = "" if isinstance(error, FileNotFoundError) and not self._stamp else str(error.strerror)
            if reason in ("", self.error):
                return
            self._reset()
            self._stamp = (0,)
            self.size = 0
            self.error = reason
        yield

    async def lines_with(self, text: str) -> set[int]:
        """The last search is remembered, so that only new lines are read for it again."""
        if self._search[0] != text:
            self._search = (text, bytearray())
        hits = self._search[1]
        entries = self.entries
        matches = matcher(text)
        with contextlib.suppress(OSError):
            while batch := entries[len(hits) : len(hits) + _SLICE_ROWS]:
                with self.path.open("rb", buffering=0) as file:
                    hits.extend(matches(os.pread(file.fileno(), entry.size, entry.offset)) for entry in batch)
                await asyncio.sleep(0)
        return {entry.line for entry in compress(entries, hits)}

    def _read(self, file: BinaryIO) -> Iterator[None]:
        file.seek(self.offset)
        pause = self.offset + _SLICE_BYTES
        self.unfinished = False
        while line := file.readline(self._max_bytes):
            size = len(line)
            row = parse(line, orjson.loads)
            while row is None and len(line) == self._max_bytes and not line.endswith(b"\n"):
                size += len(line := file.readline(self._max_bytes))
            if row is not None:
                self.entries.append(self._entry(row, size))
            elif not line.endswith(b"\n"):
                self.unfinished = bool(line.strip())
                return
            elif size > len(line) or line.removeprefix(BOM).strip():
                self.bad_lines.append(self._newlines + 1)
            self.offset += size
            self._newlines += line.endswith(b"\n")
            self._last = (len(line), zlib.crc32(line))
            if self.offset > pause:
                pause = self.offset + _SLICE_BYTES
                yield

    def _entry(self, row: Json, size: int) -> Entry:
        failure = failure_of(row)
        prompt = prompt_of(row)
        part = self._part
        reward = None if failure else number(row.get("reward"))
        task = _whole(row.get("_ng_task_index"))
        sample = _whole(row.get("_ng_rollout_index"))
        if task is None:
            task = self._unnumbered.setdefault(hash(prompt or self.offset), len(self._unnumbered))
        if part == "failures":
            # A trainer notes the steps that it has finished, so a training rollout was for the next one.
            step = _whole(row.get("step")) or 0
            part = sys.intern(f"validation_{step}" if row.get("validation") else f"step_{step + 1}")
        elif part == "reviewed":
            kind = "validation" if row.get("split") == "validation" else "step"
            part = "" if _whole(row.get("step")) is None else sys.intern(f"{kind}_{_whole(row['step'])}")
        numbers = _NO_NUMBERS if reward is None else _numbers_of(row, reward) or _NO_NUMBERS
        self.fields.update(numbers)
        return Entry(
            self,
            self._newlines + 1,
            self.offset,
            size,
            part,
            part and ("validation" if part.startswith("validation") else "train"),
            _name(row.get("source")) if part else "",
            task,
            sample,
            hash(prompt),
            _name(at(row, "agent_ref", "name")),
            "failed" if failure else "unscored" if reward is None else "scored",
            reward,
            _name(row.get("termination")),
            _name(failure),
            number(at(row, "response", "usage", "output_tokens")),
            sum(isinstance(item, dict) and item.get("type") == "function_call" for item in output_of(row)),
            number(at(row, "_ng_timings", "seconds")),
            numbers,
        )


def part_of(path: Path) -> str:
    """Return `step_3` for a trainer's `episodes/step_3.jsonl`, and nothing for a file that is not one of those."""
    return path.stem if path.parent.name == "episodes" and EPISODES_FILE.fullmatch(path.name) else ""


def _numbers_of(row: Json, reward: float) -> dict[str, float]:
    if VERDICT_FIELDS not in row:
        # A row that does not list its verdict's fields has them after the response.
        later = dropwhile(lambda name: name != "response", row)
        row[VERDICT_FIELDS] = [name for name in later if isinstance(row[name], int | float) and _is_of_verdict(name)]
    numbers = {_name(name): value for name, value in metrics_in(row).items()}
    if (advantage := number(row.get("advantage"))) is not None:
        numbers["advantage"] = advantage
    if (old := number(row.get("old_reward"))) is not None:
        numbers["old_reward"] = old
        numbers["reward_change"] = 0.0 if math.isclose(reward, old, abs_tol=1e-12) else reward - old
    if isinstance(answer := row.get("audit_answer"), str) and answer in _AUDIT_ANSWERS:
        numbers["audit_yes"] = _AUDIT_ANSWERS[answer]
    return numbers


def _is_of_verdict(name: str) -> bool:
    return name not in _NOT_OF_THE_VERDICT and not name.startswith("_ng_")


def _whole(value: object) -> int | None:
    """A trip through a data frame can turn 3 into 3.0."""
    return int(found) if (found := number(value)) is not None and found.is_integer() else None


def _name(value: object) -> str:
    """Short, shared between rows, and able to travel in a URL."""
    return "" if value is None else sys.intern(str(value)[:80].encode(errors="backslashreplace").decode())
