"""What bubblewrap shows of this machine: its programs and libraries, read-only, and none of the user's files."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

FROM_THE_HOST = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_PREFIXES = (Path("/usr"), Path("/usr/local"))
_SYSTEM_NAMES = ("bin", "sbin", "lib", "lib32", "lib64", "libx32", "libexec", "include", "share", "go")
_SYSTEM = {*_PREFIXES, *(prefix / name for prefix in _PREFIXES for name in _SYSTEM_NAMES)}


def system_arguments() -> list[str]:
    """A link stays a link, or it would show a second time what is hidden under /usr."""
    arguments = []
    for path in FROM_THE_HOST:
        is_link = os.path.islink(path) and path.count("/") == 1
        arguments += ["--symlink", os.readlink(path), path] if is_link else ["--ro-bind-try", path, path]
    return arguments


def hiding_arguments(also: Iterable[str]) -> list[str]:
    """They hide the working folder, Rollmesh's own files, these folders, and all of /usr that is not the system's."""
    package = Path(__file__).parents[1]
    is_installed = package.parent.name.endswith("-packages")
    private = [Path.cwd(), package if is_installed else package.parent, *map(Path, also)]
    private += [entry for prefix in _PREFIXES for entry in prefix.glob("*") if not entry.is_symlink()]
    shown = [Path(path) for path in FROM_THE_HOST]
    visible = {path.resolve() for path in private if path.exists()} - _SYSTEM - set(shown)
    hidden = {_reachable(path) for path in visible if any(map(path.is_relative_to, shown))}
    arguments = []
    for path in sorted(hidden):
        if hidden.isdisjoint(path.parents):
            folder = ["--tmpfs", str(path), "--remount-ro", str(path)]
            arguments += folder if path.is_dir() else ["--ro-bind", os.devnull, str(path)]
    return arguments


def _reachable(path: Path) -> Path:
    """The sandbox's user can mount nothing inside a folder that is closed to it, so that folder is hidden whole."""
    closed = (folder for folder in reversed(path.parents) if not folder.stat().st_mode & stat.S_IXOTH)
    return next(closed, path)
