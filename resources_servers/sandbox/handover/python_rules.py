"""Which changes would make Python, or pytest, load the agent's code without being asked."""

from __future__ import annotations

import ast
import os
import posixpath
import re

from resources_servers.sandbox.handover.change import Change, Roots, names_in, read_small
from resources_servers.sandbox.handover.places import Places, is_within, is_within_any

_SITE = re.compile(r"(.*?/(?:site|dist)-packages)/([^/]+)")
_STANDARD_LIBRARY = re.compile(r"(.*/lib(?:64)?/python3\.\d+t?)/([^/]+)")
_INTERPRETER_SETTINGS = re.compile(r"pyvenv\.cfg|pybuilddir\.txt|.*\._pth|python3\d+t?\.zip")
# Python imports these if they exist: at its start, or to learn which system it is on.
_IF_PRESENT = re.compile(
    r"/(sitecustomize|usercustomize|apport_python_hook|msvcrt|_winapi|winreg|_wmi|nt|org|org/python(/core)?)"
    r"(/__init__)?(\.pyc?|(\.[\w-]+)?\.so)$"
)
_PYTEST = {"pytest", "_pytest", "pluggy", "iniconfig", "py", "uv"}
# pytest and pip load these. The agent may add them, but the image's own stay.
_TOOLS = {"pip", "setuptools", "_distutils_hack", "_virtualenv", "packaging", "pygments", "exceptiongroup", "tomli"}
# Debian has these parts of the standard library in packages of their own.
_SPLIT_OFF = {"ensurepip", "tkinter", "distutils", "lib2to3", "idlelib", "config"}
_EDITABLE = re.compile(rb"import (__editable__\w+_finder); \1\.install\(\)\s*")
_MAPPING = re.compile(rb"^MAPPING[^=\n]*= (\{.{0,100000}\})$", re.MULTILINE)


class PythonRules:
    def __init__(self, roots: Roots, places: Places, standard_modules: list[str]) -> None:
        self._roots = roots
        self._places = places
        self._standard_modules = {name.lower() for name in standard_modules}
        # Each is filled before the first change to its folder, so it describes the image.
        self._tools_by_site: dict[str, set[str] | None] = {}
        self._is_standard_library: dict[str, bool] = {}

    def look_at(self, folder: str) -> None:
        """Call this before anything is written at this path."""
        if folder.endswith(("/site-packages", "/dist-packages")):
            self._tools_by_site[folder] = self._tools_in(folder)
        elif posixpath.basename(folder).startswith("python3"):
            self._is_standard_library[folder] = os.path.exists(f"{self._roots.tests}{folder}/os.py")

    def is_package(self, path: str) -> bool:
        return _SITE.match(path) is not None

    def forbids(self, change: Change) -> bool:
        if in_site := _SITE.match(change.path):
            return self._forbids_in_site(change, in_site[1], in_site[2])
        if _IF_PRESENT.search(change.path) or _is_plugin(change):
            return True
        if _INTERPRETER_SETTINGS.fullmatch(change.name):
            return change.old is not None or any(is_within(place, change.folder) for place in self._places.code)
        in_library = _STANDARD_LIBRARY.match(change.path)
        if in_library and self._is_standard_library.get(in_library[1]):
            is_site = in_library[2].endswith("-packages") and not change.is_link
            return change.old is not None or not (is_site or _stem(in_library[2]) in _SPLIT_OFF)
        return self._shadows_a_module(change)

    def _forbids_in_site(self, change: Change, site: str, entry: str) -> bool:
        tools = self._tools_by_site.get(site)
        if tools is None:
            return False
        stem = _stem(entry)
        if stem in tools or stem.startswith("pytest_") or _is_plugin(change):
            return True
        if change.folder == site and entry.endswith(".pth"):
            return not self._names_only_folders(change)
        if change.is_link and entry.endswith(("-info", ".egg")):
            return True
        shadows = stem in self._standard_modules and not entry.endswith("-info")
        return shadows or _IF_PRESENT.match(change.path[len(site) :]) is not None

    def _tools_in(self, site: str) -> set[str] | None:
        """None for an environment that the agent has made, which no tool of the tests uses by itself."""
        here = self._roots.tests + site
        if not (os.path.isdir(here) or is_within_any(site, self._places.code)):
            return None
        entries = names_in(here)
        tools = _PYTEST | (_TOOLS & set(map(_stem, entries)))
        for entry in entries:
            entry_points = read_small(f"{here}/{entry}/entry_points.txt") or b""
            plugins = entry_points.partition(b"[pytest11]")[2].partition(b"\n[")[0]
            if modules := re.findall(r"=\s*(\w+)", plugins.decode(errors="replace")):
                tools |= {_stem(entry), *map(str.lower, modules)}
        return tools

    def _names_only_folders(self, change: Change) -> bool:
        """Such a `.pth` file is what `pip install -e` leaves. One that runs setuptools' finder is made into one."""
        if change.new is None:
            return True
        content = change.new_content()
        if content is None:
            return False
        if finder := _EDITABLE.fullmatch(content):
            module = read_small(f"{self._roots.agent}{change.folder}/{finder[1].decode()}.py")
            content = _folders_of_finder(module or b"") or content
        folders = [os.fsdecode(line) for line in content.splitlines() if line.strip()]
        if not all(map(self._is_plain_folder, folders)):
            return False
        for folder in folders:
            self._places.guard(folder)
        change.content = content
        return True

    def _is_plain_folder(self, folder: str) -> bool:
        """Only such a folder is looked through for start-up files and plug-ins."""
        if not (folder.startswith("/") and folder == posixpath.normpath(folder) and folder.isprintable()):
            return False
        parts = folder.split("/")
        steps = [self._roots.agent + "/".join(parts[:end]) for end in range(2, len(parts) + 1)]
        is_plain = all(os.path.isdir(step) and not os.path.islink(step) for step in steps)
        return is_plain and not self.is_package(f"{folder}/module")

    def _shadows_a_module(self, change: Change) -> bool:
        """In a folder that comes before the standard library on Python's path."""
        if change.name.startswith("__init__."):
            module = change.folder
        elif change.name.endswith((".py", ".pyc", ".so")) or (change.is_link and "." not in change.name):
            module = change.path
        else:
            return False
        folder, name = posixpath.split(module)
        stem = name.partition(".")[0]
        is_known = stem in self._standard_modules or stem in _PYTEST or stem in _TOOLS
        comes_first = folder in self._places.modules or self._places.is_around_tests(folder)
        return change.old is None and is_known and comes_first


def _stem(entry: str) -> str:
    """The module or distribution that an entry of a folder on Python's path belongs to."""
    return re.split(r"[.-]", entry)[0].lower()


def _is_plugin(change: Change) -> bool:
    if change.new is None:
        return False
    if change.name == "entry_points.txt":
        content = change.new_content()
        return content is None or b"pytest11" in content
    return change.is_link and change.name.lower().endswith((".dist-info", ".egg-info"))


def _folders_of_finder(module: bytes) -> bytes | None:
    found = _MAPPING.search(module)
    try:
        mapping = ast.literal_eval(found[1].decode()) if found else {}
        return b"\n".join(sorted({os.fsencode(posixpath.dirname(path)) for path in mapping.values()}))
    except (ValueError, SyntaxError, TypeError, AttributeError, MemoryError):
        return None
