"""The folder in which a launch's servers keep what must outlive their restarts, such as uploaded weights."""

import contextlib
import fcntl
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from ng_core.locks import try_lock

_PREFIX = ".state_"
# It says that a launcher made the folder, and is locked for as long as that one lives.
_MARK = ".launcher"


def new_name(log_dir: Path) -> Path:
    return log_dir.resolve() / f"{_PREFIX}{secrets.token_hex(6)}"


@contextlib.contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Make it, and remove it afterwards. Those beside it whose launchers were killed go first."""
    for mark in folder.parent.glob(f"{_PREFIX}*/{_MARK}"):
        # Also where the file system has no locks, it can't be told that the owner is gone.
        with contextlib.suppress(OSError), mark.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(mark.parent, ignore_errors=True)
    folder.mkdir()
    try:
        with (folder / "draft").open("wb") as own:
            try_lock(own.fileno())
            # Only now, or another launcher could find it unlocked.
            (folder / "draft").rename(folder / _MARK)
            yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
