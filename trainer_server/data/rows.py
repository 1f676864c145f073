"""A dataset's rows as the trainer holds them: on the disk, for random access in a shuffled order."""

import functools
import hashlib
import logging
import random
import tempfile
from array import array
from collections.abc import Iterator

from ng_core.datasets.reader import Row
from ng_core.jsontext import Json, dumps, loads
from ng_core.protocol.errors import UsageError

logger = logging.getLogger(__name__)


class Rows:
    """Rows for random access. They wait in an unnamed file, so a large dataset takes little memory."""

    def __init__(self, rows: Iterator[Json]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("q")
        digest = hashlib.sha256()
        for row in rows:
            self._offsets.append(self._file.tell())
            line = dumps(row) + b"\n"
            self._file.write(line)
            digest.update(line)
        self.digest = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Json:
        self._file.seek(self._offsets[index])
        return loads(self._file.readline())  # type: ignore[no-any-return]


class Epochs:
    """Each epoch is a new shuffle, so the count of draws is the whole data position."""

    def __init__(self, size: int, seed: str) -> None:
        self._size = size
        self._seed = seed
        # Near the end of an epoch, rows of two are in flight.
        self._order_of = functools.lru_cache(maxsize=2)(self._shuffled)

    def row_of(self, draw: int) -> int:
        epoch, position = divmod(draw, self._size)
        return self._order_of(epoch)[position]

    def _shuffled(self, epoch: int) -> list[int]:
        order = list(range(self._size))
        random.Random(f"{self._seed} {epoch}").shuffle(order)
        return order


def readable(
    rows: Iterator[Row], file: str, max_failure_rate: float, unreadable: list[str]
) -> Iterator[tuple[int, Json]]:
    """Yield each row that can be read with its line, and note in `unreadable` why each other one can't."""
    count = 0
    problems = 0
    first = ""
    for row in rows:
        count += 1
        if row.data is not None:
            yield row.line, row.data
            continue
        problems += 1
        first = first or f"line {row.line}: {row.error}"
        unreadable.append(f"{file}, line {row.line}: {row.error}")
        if problems <= 5:
            logger.warning("%s, line %d is left out: %s", file, row.line, row.error)
    if problems > max_failure_rate * count:
        raise UsageError(f"{file}: {problems} of {count} rows can't be read (max_failure_rate); {first}")
    if problems > 5:
        logger.warning("%s: %d of %d rows are left out", file, problems, count)
