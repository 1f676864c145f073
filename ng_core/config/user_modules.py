"""The modules of a user's own that a file imports, as opposed to installed libraries and ours."""

import ast
import contextlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from ng_core.config.paths import PACKAGE_ROOT

_OUR_PACKAGES = ("ng_core", "ng_cli", "rollmesh")
_KIND_PACKAGES = ("models_servers", "resources_servers", "agent_servers", "trainer_server")


def loaded_since(before: set[str]) -> dict[str, Path]:
    """However they were found: by a name that was worked out, or on a path that the user's code has added."""
    # A copy, because another thread may be importing.
    modules = sys.modules.copy()
    files = {name: getattr(modules[name], "__dict__", {}).get("__file__") for name in modules.keys() - before}
    return {name: Path(file) for name, file in files.items() if isinstance(file, str) and _is_users(file)}


def imported_by(files: Iterable[Path], folders: list[Path], modules: Iterable[str] = ()) -> dict[str, Path]:
    """By their import statements, without running any: also those in a function, or under another interpreter.

    Modules are looked for in `folders`, and then where this interpreter finds them. Those in `modules` count too.
    """
    found: dict[str, Path] = {}
    waiting = [*map(_with_packages, modules), *(_names_in(file, "") for file in files)]
    for names in waiting:
        for name in names:
            if name not in found and (module := find_module(name, folders)):
                found[name] = module
                waiting.append(_names_in(module, name if module.name == "__init__.py" else name.rpartition(".")[0]))
    return found


def _names_in(file: Path, package: str) -> Iterator[str]:
    """Each module that a statement may import, with the packages above it."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return
    for node in nodes:
        for name in _imported_in(node, package):
            yield from _with_packages(name)


def _with_packages(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[: count + 1]) for count in range(len(parts)))


def _imported_in(node: ast.AST, package: str) -> list[str]:
    match node:
        case ast.Import(names=names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module=module, names=names, level=level):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * level + (module or ""), package)
                return [f"{base}.{alias.name}" for alias in names]
        case ast.Call(
            func=ast.Attribute(attr="import_module") | ast.Name(id="import_module" | "__import__"),
            args=[ast.Constant(value=str(name)), *_],
        ):
            return [name]
    return []


def find_module(name: str, folders: list[Path]) -> Path | None:
    """Its file, if it is one of the user's."""
    top, *below = name.split(".")
    if not top or top in sys.stdlib_module_names:
        return None
    places = [folder / top for folder in folders]
    with contextlib.suppress(ImportError, ValueError):
        # For a name without dots, this imports nothing.
        if spec := importlib.util.find_spec(top):
            places += map(Path, spec.submodule_search_locations or ())
            places += [Path(spec.origin).with_suffix("")] if spec.origin and spec.origin.endswith(".py") else []
    for place in (place.joinpath(*below) for place in places):
        for file in (place / "__init__.py", place.with_name(f"{place.name}.py")):
            if file.is_file():
                return file if _is_users(str(file)) else None
    return None


def _is_users(file: str) -> bool:
    is_library = "/site-packages/" in file or "/dist-packages/" in file
    return file.startswith("/") and not (is_library or file.startswith(_folders_of_python_and_ours()))


@cache
def _folders_of_python_and_ours() -> tuple[str, ...]:
    ours = (f"{PACKAGE_ROOT / package}/" for package in (*_OUR_PACKAGES, *_KIND_PACKAGES))
    return (f"{sysconfig.get_path('stdlib')}/", *ours)
