"""Which of an agent's changes the tests don't get, and of what kind each is."""

from __future__ import annotations

import fnmatch
import os
import posixpath
import re
import stat
import struct

from resources_servers.sandbox.handover.change import Change, Roots, names_in
from resources_servers.sandbox.handover.order import Order
from resources_servers.sandbox.handover.places import Places, is_for_tests, is_within, is_within_any
from resources_servers.sandbox.handover.python_rules import PythonRules

# A pattern also covers what lies under it, and `~` is any user's home.
_START_UP_FILES = {
    "shell": """
        /etc/profile /etc/profile.d /etc/bash.bashrc /etc/bashrc /etc/environment /etc/bash_completion*
        ~/.bashrc ~/.bashrc.d ~/.bash_profile ~/.bash_login ~/.bash_logout ~/.bash_aliases ~/.profile
        ~/.cargo/env ~/.nvm/*.sh */etc/profile.d
    """,
    "programs": "/etc/ld.so.preload /etc/ld.so.conf* /etc/ld-musl-* /etc/nsswitch.conf /etc/perl */glibc-hwcaps",
    "python": "/etc/python*",
    "installers": """
        /etc/apt /etc/dpkg /etc/debconf.conf /var/lib/apt /var/lib/dpkg /var/cache/apt /var/cache/debconf
        /etc/apk /etc/dnf /etc/yum* /etc/pip.conf /etc/xdg/pip /etc/uv /etc/xdg/uv /usr/pip.conf /usr/local/pip.conf
        /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/*.[0-9] /etc/ssl/openssl.cnf /etc/ca-certificates*
        /usr/local/share/ca-certificates /usr/share/ca-certificates /etc/pki/ca-trust /etc/wgetrc
        ~/.pip ~/.config/pip ~/.config/uv ~/.cache/pip ~/.cache/uv ~/.local/share/uv ~/.local/bin/env
        ~/.curlrc ~/.config/curlrc ~/.wgetrc ~/.condarc ~/.npmrc
    """,
}
# A link in place of such a folder would bring in all that the rules keep out of it.
_LEADS_TO_SETTINGS = re.compile(
    r"/(\.config|\.cache|\.local|\.local/share|\.local/lib/.*|site-packages|dist-packages|lib/python3[^/]*)$"
    r"|^/etc/(xdg|ssl|ssl/certs|pki)$|^/(etc|var|var/lib|var/cache|home|home/[^/]+|logs)$"
)
_PYTEST_FILES = {"conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"}
_MAY_SET_PYTEST = {"pyproject.toml", "setup.cfg", "tox.ini"}
# TOML can spell a key with escapes.
_NAMES_PYTEST = re.compile(rb"pytest|\\[uUx]")
_TEST_RUNNERS = re.compile(r"pytest(-3)?|py\.test(-3)?|uvx?")
# Test scripts install these into /usr/bin, over whatever is there.
_INSTALLED_BY_TESTS = re.compile(r"curl|wget|git|pip3?|python(3[.\d]*)?")
_LIBRARY_CACHE = b"glibc-ld.so.cache1.1"


class Rules:
    """Make it before anything is copied: it notes what the image has."""

    def __init__(self, order: Order, roots: Roots, places: Places) -> None:
        self._order = order
        self._roots = roots
        self._places = places
        self.python = PythonRules(roots, places, order.standard_modules)
        homes = "|".join(["/home/[^/]+", *map(re.escape, places.homes)])
        self._start_up = {kind: _pattern(paths, homes) for kind, paths in _START_UP_FILES.items()}
        self._programs = {name for folder in places.programs for name in names_in(roots.tests + folder)}
        cache = Change(roots, "/etc/ld.so.cache", None, None).old_content()
        self._libraries = _libraries_in(cache)

    def withholds(self, change: Change) -> str | None:
        """The kind of change, unless the tests get it."""
        kind = self._kind_of(change)
        return None if kind in self._order.trusted else kind

    def _kind_of(self, change: Change) -> str | None:
        for kind, pattern in self._start_up.items():
            if pattern.match(change.path):
                return kind
        if change.path == "/etc/passwd":
            return None if _keeps_accounts(change) else "shell"
        if change.old is not None and change.folder == "/etc/ssl/certs":
            return "installers"
        if self._sets_pytest(change):
            return "pytest"
        if self.python.forbids(change):
            return "python"
        if self.python.is_package(change.path) or "/node_modules/" in change.path:
            return None
        return "programs" if self._displaces_a_program(change) or self._is_detour(change) else None

    def _sets_pytest(self, change: Change) -> bool:
        """pytest reads the folders of its tests, and those above them."""
        if not (change.folder == "/" or self._order.pytest_elsewhere) or self.python.is_package(change.path):
            return False
        if change.name.startswith("__init__.") and self._places.is_around_tests(change.folder):
            # In a package of the image that holds tests among its code, this file is part of what they test.
            return change.old is None or is_for_tests(change.folder)
        if change.name in _MAY_SET_PYTEST:
            new = b"" if change.new is None else change.new_content()
            return new is None or _NAMES_PYTEST.search(new + change.old_content()) is not None
        return change.name in _PYTEST_FILES

    def _displaces_a_program(self, change: Change) -> bool:
        if change.path == "/etc/ld.so.cache":
            new = _libraries_in(change.new_content() or b"")
            return any(new.get(name) != files for name, files in self._libraries.items())
        if change.old is not None:
            return is_within_any(change.path, self._places.code) or self._is_beside_an_interpreter(change)
        if change.folder in self._places.programs:
            if change.name in self._programs or _TEST_RUNNERS.fullmatch(change.name):
                return True
            return change.folder != "/usr/bin" and _INSTALLED_BY_TESTS.fullmatch(change.name) is not None
        is_searched = change.folder in self._places.libraries or change.folder in self._places.code
        return is_searched and os.fsencode(change.name) in self._libraries

    def _is_beside_an_interpreter(self, change: Change) -> bool:
        prefix, name = posixpath.split(change.folder)
        here = self._roots.tests + prefix
        return name == "bin" and any(entry.startswith("python3") for entry in names_in(f"{here}/lib"))

    def _is_detour(self, change: Change) -> bool:
        if not change.is_link:
            return False
        places = self._places.code | self._places.homes | self._places.modules | self._places.skipped
        return bool(_LEADS_TO_SETTINGS.search(change.path)) or any(is_within(place, change.path) for place in places)


def _pattern(paths: str, homes: str) -> re.Pattern[str]:
    choices = []
    for path in paths.split():
        start = f"(?:{homes})" if path.startswith("~") else ""
        for ending in ("", "/*"):
            choices.append(start + fnmatch.translate(path.lstrip("~") + ending))
    return re.compile("|".join(choices))


def _keeps_accounts(change: Change) -> bool:
    """The tests' user and home are looked up in this file."""

    def accounts(content: bytes) -> dict[bytes, list[bytes]]:
        # The first line for a name or an id counts.
        lines = [line.strip().split(b":") for line in reversed(content.splitlines())]
        return {key: fields[2:4] + fields[5:6] for fields in lines for key in fields[0:3:2]}

    is_plain = change.new is not None and stat.S_ISREG(change.new.st_mode)
    new = accounts(change.new_content() or b"")
    return is_plain and all(new.get(key) == fields for key, fields in accounts(change.old_content()).items())


def _libraries_in(cache: bytes) -> dict[bytes, set[bytes]]:
    """The files for each name in glibc's cache: a header of 48 bytes, entries of 24, and then their strings."""
    if not cache.startswith(_LIBRARY_CACHE):
        return {}
    libraries: dict[bytes, set[bytes]] = {}
    try:
        (count,) = struct.unpack_from("=I", cache, len(_LIBRARY_CACHE))
        for number in range(count):
            name, file = (cache[at : cache.index(0, at)] for at in struct.unpack_from("=II", cache, 52 + 24 * number))
            libraries.setdefault(name, set()).add(file)
    except (struct.error, ValueError):
        return {}
    return libraries
