"""The folders of the setting `import_paths`, which come before all others when the user's code imports a module."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ng_core.config.kinds import FOLDERS
from ng_core.config.paths import find_path, not_found
from ng_core.config.tree import Node, Problem
from ng_core.jsontext import Json


def find_import_paths(tree: Node, resolved: Json, problems: list[Problem]) -> tuple[str, ...]:
    """A value of the wrong type is reported with the other settings."""
    listed = resolved.get("import_paths")
    origin = tree.origin_at(("import_paths",))
    folders = []
    for name in listed if isinstance(listed, list) else ():
        if folder := find_path(str(name), origin):
            folders.append(str(folder))
        else:
            problems.append(Problem(origin, ("import_paths",), not_found(str(name), origin)))
    return tuple(folders)


def import_from(folders: Sequence[str]) -> None:
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    for search_path, folder in _kind_folders(folders):
        if folder not in search_path:
            # Our own folder stays first.
            search_path.insert(1, folder)


@contextlib.contextmanager
def forgetting_imports_from(folders: Sequence[str]) -> Iterator[None]:
    """The process that checks a config may go on to check another, whose modules have the same names."""
    added = [folder for folder in folders if folder not in sys.path]
    loaded_before = set(sys.modules)
    try:
        yield
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in added]
        for search_path, folder in _kind_folders(added):
            if folder in search_path:
                search_path.remove(folder)
        for name in sys.modules.copy().keys() - loaded_before if added else ():
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            # An entrypoint's module has a name of its own, by which its classes are still looked up.
            if not name.startswith("ng_entrypoints.") and any(Path(file).is_relative_to(folder) for folder in added):
                del sys.modules[name]


def _kind_folders(folders: Sequence[str]) -> Iterator[tuple[list[str], str]]:
    """A user's `resources_servers/` is imported as a part of our package of that name."""
    for package in FOLDERS.values():
        for folder in folders:
            if package in sys.modules and Path(folder, package).is_dir():
                yield sys.modules[package].__path__, str(Path(folder, package))  # type: ignore[misc]
