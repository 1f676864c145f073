"""Where the tests' tools come from, and so which folders a running service may share with them. No I/O."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable

from resources_servers.sandbox.handover.order import Order

_CODE_NAMES = ("bin", "sbin", "lib", "lib32", "lib64", "libexec")
_MORE_CODE = ("/etc/alternatives", "/usr/share/perl", "/usr/share/perl5", "/usr/share/debconf")
_SYSTEM = ("/usr", "/etc", "/root", "/logs", "/var/cache", "/var/lib/apt", "/var/lib/dpkg")
_NEVER_HANDED_OVER = ("/proc", "/sys", "/dev", "/tests", "/logs/verifier", "/.dockerenv", "/rollmesh")


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def is_within_any(path: str, folders: Iterable[str]) -> bool:
    return any(is_within(path, folder) for folder in folders)


def is_for_tests(folder: str) -> bool:
    return not {"test", "tests"}.isdisjoint(folder.split("/"))


class Places:
    def __init__(self, order: Order) -> None:
        self.workdir = posixpath.normpath(order.workdir)
        self._variables = order.variables
        self._pytest_elsewhere = order.pytest_elsewhere
        self._test_folder_names = set(order.test_folder_names)
        self.homes = {"/root", *self._listed("HOME")}
        self.made_by_tests = {self._absolute(path) for path in order.made_by_tests}
        self.skipped = {*_NEVER_HANDED_OVER, *order.provided}

        # The installers of uv and Rust put these first on the path.
        installed = [f"{home}/{name}/bin" for home in self.homes for name in (".local", ".cargo")]
        self.programs = {*self._listed("PATH"), *installed, *map(self._absolute, order.tool_folders)}
        self.libraries = set(self._listed("LD_LIBRARY_PATH"))
        self.modules = set(self._listed("PYTHONPATH"))
        prefixes = {"/", "/usr", "/usr/local", *map(posixpath.dirname, self.programs)} - ({self.workdir} - {"/"})
        in_prefixes = {posixpath.join(prefix, name) for prefix in prefixes for name in _CODE_NAMES}
        self.code = in_prefixes | self.programs | self.libraries | set(_MORE_CODE)

        self._guarded = self.code | self.homes | self.modules | set(_SYSTEM)
        if not order.as_root:
            self._guarded.add("/home")
        # A mount can hide a folder from a service with Docker, but not with bubblewrap.
        can_hide = bool(order.agent_pid)
        self._hidden_in = {posixpath.dirname(path) for path in self.made_by_tests}
        if not can_hide:
            self._guarded |= self.made_by_tests
        if order.loads_from_workdir or order.pytest_elsewhere:
            self.modules.add(self.workdir)
            if "folders" not in order.trusted and self.workdir != "/":
                self._guarded.add(self.workdir)

    def guard(self, folder: str) -> None:
        """Tools will load code from this folder too."""
        self._guarded.add(folder)

    def is_around_tests(self, folder: str) -> bool:
        """pytest may put such a folder first on Python's path, and import its `__init__.py`."""
        if not self._pytest_elsewhere:
            return folder == "/"
        return (
            is_within(self.workdir, folder)
            or posixpath.basename(folder) in self._test_folder_names
            or is_for_tests(folder)
        )

    def can_share(self, folder: str) -> bool:
        if any(is_within(place, folder) for place in self._guarded | self.skipped):
            return False
        if any(is_within(place, folder) and place != folder for place in self._hidden_in):
            return False
        around = [place for place in self._guarded if is_within(folder, place)]
        # The working folder may lie in a guarded one, as /usr/src/app does.
        return all(is_within(folder, self.workdir) and not is_within(place, self.workdir) for place in around)

    def _listed(self, variable: str) -> list[str]:
        return [self._absolute(entry) for entry in self._variables.get(variable, "").split(":") if entry]

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.workdir, path))
