"""Writing a run's files, so that a failure names the file and leaves the run resumable."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from ng_core.atomic import atomic_write
from ng_core.protocol.errors import ResumableError


def replace_file(path: Path, chunks: Iterable[bytes]) -> None:
    with writing(path), atomic_write(path, fsync=True) as file:
        file.writelines(chunks)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ResumableError(f"can't write {path}: {error.strerror}") from None
