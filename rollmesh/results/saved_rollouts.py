"""Read back a collector's file of rollouts or failures, in order or by offset."""

import codecs
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from ng_core.config.settings import Settings
from ng_core.jsontext import Json, loads_within
from ng_core.locks import try_lock
from ng_core.protocol.body import ErrorReply, check
from ng_core.protocol.errors import MeshError, UsageError
from ng_core.protocol.rows import RunRequest, VerifyRequest, check_score

logger = logging.getLogger(__name__)


class SavedRollouts:
    def __init__(self, path: Path, settings: Settings, *, failures: bool = False) -> None:
        self.path = path
        self._failures = failures
        # A line holds a row and a response, each of which may be as large as the limits.
        self._max_bytes = 2 * settings.max_body_bytes
        self._max_nesting = 2 * settings.max_nesting

    def __enter__(self) -> Self:
        try:
            if not self.path.is_file():
                problem = "not a plain file" if self.path.exists() else "no such file"
                raise UsageError(f"{self.path}: {problem}; name the .jsonl file that ng_collect_rollouts wrote")
            self.file = self.path.open("rb")
        except OSError as error:
            raise UsageError(f"{self.path}: can't be read: {error.strerror}") from None
        if not try_lock(self.file.fileno(), shared=True):
            self.file.close()
            raise UsageError(f"a collector is still writing {self.path}")
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def __iter__(self) -> Iterator[tuple[int, int, Json]]:
        """Each line's number, offset and checked record."""
        number = offset = 0
        while line := self._line_at(offset):
            number += 1
            try:
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    yield number, offset, self._checked(line)
            except (MeshError, UsageError) as error:
                raise UsageError(f"{self.path}: line {number} is no saved rollout: {error}") from None
            except ValueError:
                if line.endswith(b"\n") or b"\r" in line or not line.startswith(b'{"'):
                    problem = f"is not JSON of at most {self._max_nesting} levels; write one object a line, in UTF-8"
                    raise UsageError(f"{self.path}: line {number} {problem}, without compression") from None
                logger.warning("%s: line %d is cut short, and is left out", self.path, number)
                return
            offset += len(line)

    def at(self, offset: int) -> Json:
        return loads_within(self._line_at(offset).removeprefix(codecs.BOM_UTF8), self._max_nesting)  # type: ignore[no-any-return]

    def _line_at(self, offset: int) -> bytes:
        self.file.seek(offset)
        return self.file.readline(self._max_bytes + 1)

    def _checked(self, line: bytes) -> Json:
        if len(line) > self._max_bytes:
            raise UsageError("it is longer than twice max_body_bytes")
        record: Json = loads_within(line.removeprefix(codecs.BOM_UTF8), self._max_nesting)
        if not isinstance(record, dict):
            raise UsageError("it is not an object")
        self.check_fields(record)
        return record

    def check_fields(self, record: Json) -> None:
        if self._failures:
            check(ErrorReply, record)
        else:
            check(VerifyRequest, record)
            check(RunRequest, record)
            check_score(record, "")
