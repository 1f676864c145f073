"""One path at which the agent's sandbox differs from the image."""

from __future__ import annotations

import os
import posixpath
import stat
from dataclasses import dataclass

# A settings file that is longer is not looked into, and counts as harmful.
MAX_SETTINGS_BYTES = 2**22


@dataclass(frozen=True)
class Roots:
    """What comes before an absolute path to reach it in each sandbox."""

    agent: str
    tests: str


@dataclass
class Change:
    roots: Roots
    path: str
    # None where there is no such path.
    old: os.stat_result | None
    new: os.stat_result | None
    # Set once it has been read. These bytes are then written, so that a service can't swap them after the check.
    content: bytes | None = None

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def is_link(self) -> bool:
        return self.new is not None and stat.S_ISLNK(self.new.st_mode)

    def new_content(self) -> bytes | None:
        if self.content is None:
            self.content = read_small(self.roots.agent + self.path)
        return self.content

    def old_content(self) -> bytes:
        return read_small(self.roots.tests + self.path) or b""


def open_plain(path: str) -> int:
    """Follows no link at the end of the path, and never waits for a pipe."""
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def read_small(path: str) -> bytes | None:
    """None unless it is a plain file of a size that settings have."""
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return None
        with os.fdopen(open_plain(path), "rb") as file:
            content = file.read(MAX_SETTINGS_BYTES + 1)
    except OSError:
        return None
    return content if content is not None and len(content) <= MAX_SETTINGS_BYTES else None


def names_in(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()
