"""Digests of files, which may be as large as a model. They show a change, and are no defence against forgery."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

# Less is read faster than its digest is looked up.
_REMEMBERED_BYTES = 16 * 2**20
# A file system's clock is coarse, so a file this new could still change without a new time stamp.
_SETTLED_SECONDS = 2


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
    # No program can set a file's ctime, and every write does.
    stamp = _of([names, [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses]])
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


def path_digest(path: Path, is_left_out: Callable[[Path], bool] = lambda _: False) -> str:
    """Of a file, or of all that a folder holds but what Python, Git and editors leave there."""
    try:
        if not path.is_dir():
            return contents_digest({"": path} if path.is_file() else {})
        return contents_digest({str(file.relative_to(path)): file for file in _files_in(path, is_left_out)})
    except OSError as error:
        return f"unreadable: {error.strerror}"


def _files_in(
    folder: Path, is_left_out: Callable[[Path], bool], above: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return
    for entry in folder.iterdir():
        is_litter = entry.name in ("__pycache__", ".git", ".pytest_cache", ".ipynb_checkpoints", ".DS_Store")
        if is_litter or entry.name.endswith(("~", ".swp")) or is_left_out(entry):
            continue
        if entry.is_dir():
            yield from _files_in(entry, is_left_out, above | {real})
        elif entry.is_file():
            yield entry


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _of(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


def _memo_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rollmesh", "digests")
