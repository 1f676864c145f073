"""Digests of files, which may be as large as a model. They show a change, and are no defence against forgery."""

import contextlib
import hashlib
import os
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

from ng_core.run_outputs import outputs_among

# Less is read faster than its digest is looked up.
_REMEMBERED_BYTES = 16 * 2**20
# A file system's clock is coarse, so a file this new could still change without a new time stamp.
_SETTLED_SECONDS = 2
_LITTER = ("__pycache__", ".git", ".pytest_cache", ".ipynb_checkpoints", ".DS_Store")


class Stamp(NamedTuple):
    """Every write changes it: no program can set a file's ctime."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_digests(paths: Sequence[Path]) -> list[str]:
    """It reads every byte."""
    with ThreadPoolExecutor(4) as readers:
        return list(readers.map(_file_digest, paths))


def contents_digest(files: dict[str, Path]) -> str:
    """Of names and contents together. Large files are read again only once one of them has been written."""
    names = sorted(files)
    statuses = [files[name].stat() for name in names]
    if sum(status.st_size for status in statuses) < _REMEMBERED_BYTES:
        return _of([names, [_file_digest(files[name]) for name in names]])
    stamp = _of([names, [tuple(stamp_of(status)) for status in statuses]])
    memo = _memo_folder() / _of([files[name].resolve() for name in names[:1]])
    with contextlib.suppress(OSError, ValueError):
        known_stamp, digest = memo.read_text().split()
        if known_stamp == stamp and len(digest) == len(stamp):
            return digest
    is_settled = max(status.st_ctime for status in statuses) < time.time() - _SETTLED_SECONDS
    digest = _of([names, file_digests([files[name] for name in names])])
    if is_settled:
        with contextlib.suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(f"{stamp} {digest}")
    return digest


def path_digest(path: Path, left_out: Collection[str] = ()) -> str:
    """Of a file, or of all that a folder holds but what Python, Git, editors and runs leave there."""
    try:
        return contents_digest({name: Path(file) for name, file in files_behind(path, left_out).items()})
    except OSError as error:
        return f"unreadable: {error.strerror}"


def files_behind(path: Path, left_out: Collection[str] = ()) -> dict[str, str]:
    """The files that its digest covers, by their names within it. `left_out` has absolute paths."""
    if path.is_dir():
        prefix = os.path.join(path, "")
        return {file.removeprefix(prefix): file for file in _files_in(str(path), left_out)}
    files = {"": str(path)} if path.is_file() else {}
    # What is written to an SQLite database may stay in this log for long.
    log = f"{path}-wal"
    return files | ({"-wal": log} if _has_contents(log) else {})


def _files_in(folder: str, left_out: Collection[str], above: frozenset[str] = frozenset()) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as listing:
        entries = {entry.name: entry for entry in listing}
    outputs = outputs_among(Path(folder), entries)
    for name, entry in entries.items():
        is_litter = name in _LITTER or name.endswith(("~", ".swp")) or _is_left_by_reader(entry, entries)
        if is_litter or name in outputs or entry.path in left_out or f"{real}/{name}" in left_out:
            continue
        if entry.is_dir():
            yield from _files_in(entry.path, left_out, above | {real})
        elif entry.is_file():
            yield entry.path


def _is_left_by_reader(entry: os.DirEntry[str], neighbours: Collection[str]) -> bool:
    """SQLite makes these beside a database even if it only reads."""
    database, _, ending = entry.name.rpartition("-")
    return database in neighbours and (ending == "shm" or (ending == "wal" and not _has_contents(entry.path)))


def _has_contents(file: str) -> bool:
    try:
        return os.path.getsize(file) > 0
    except OSError:
        return False


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _of(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


def _memo_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rollmesh", "digests")
