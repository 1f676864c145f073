"""Find and import the class behind a server: a built-in folder, the user's own file, or a pickled class."""

import contextlib
import importlib
import importlib.util
import sys
import traceback
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from ng_core.config.capabilities import Capability
from ng_core.config.import_paths import import_from
from ng_core.config.kinds import FOLDERS, KIND_NAMES, RENAMED, Kind
from ng_core.config.paths import PACKAGE_ROOT, find_path, not_found
from ng_core.config.pickled_class import SUFFIX, PickledClass
from ng_core.config.schema import Implementation, ServerConfig
from ng_core.config.tree import Origin, display
from ng_core.config.user_modules import loaded_since
from ng_core.protocol.errors import UsageError, did_you_mean, missing_extra

USER_PACKAGE = "ng_entrypoints"
# A resources server with this field is NeMo Gym's of that name, which our `nemo_gym` runs.
NEMO_GYM_SERVER = "nemo_gym_server"
Base = TypeVar("Base")


class MissingImport(UsageError):
    """The file imports something that this interpreter lacks."""


@dataclass(frozen=True)
class ServerCode:
    """A server's code is a built-in with this name, a class in a file, or a class that a Python caller has given."""

    kind: Kind
    name: str
    file: str | None = None
    # For a file that holds several.
    class_name: str | None = None
    pickled: PickledClass | None = None
    # The setting `import_paths`, as it was found.
    import_path: tuple[str, ...] = ()


def built_ins(kind: Kind) -> list[str]:
    return sorted(app.parent.name for app in (PACKAGE_ROOT / FOLDERS[kind]).glob("*/app.py"))


def locate(
    kind: Kind, name: str, entrypoint: str | None, origin: Origin, import_path: tuple[str, ...] = ()
) -> ServerCode:
    built_in = RENAMED.get(name, name)
    if built_in in built_ins(kind) and (
        # A built-in may take the user's file as a part of itself, such as a policy's network.
        entrypoint in (None, "app.py") or "entrypoint" in load_class(ServerCode(kind, built_in)).config_type().aliases
    ):
        return ServerCode(kind, built_in, import_path=import_path)
    if entrypoint is None:
        for other in FOLDERS:
            if built_in in built_ins(other):
                raise UsageError(f"'{name}' is one of the {other}, not of the {kind}")
        hint = did_you_mean(name, built_ins(kind))
        raise UsageError(f"unknown implementation '{name}'{hint} (for code of your own, set `entrypoint`)")
    file_name, _, class_name = entrypoint.partition(":")
    # In NeMo Gym's layout the entrypoint is relative to the implementation's folder.
    file = find_path(file_name, origin) or find_path(Path(kind, name, file_name), origin)
    if file is None or not file.is_file():
        raise UsageError(not_found(file_name, origin))
    if file.name.endswith(SUFFIX):
        return ServerCode(kind, name, pickled=PickledClass.from_file(file, import_path), import_path=import_path)
    return ServerCode(kind, name, str(file), class_name or None, import_path=import_path)


def load_class(source: ServerCode) -> type[Implementation]:
    claim_package_names()
    import_from(source.import_path)
    if source.pickled:
        return source.pickled.unpickle()
    if source.file:
        module = _import_file(Path(source.file))
        where = display(Path(source.file))
    else:
        module = importlib.import_module(f"{FOLDERS[source.kind]}.{source.name}.app")
        where = source.name
    classes = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Implementation) and getattr(value, "kind", "") == source.kind
    }
    if source.class_name:
        if source.class_name not in classes:
            raise UsageError(f"{where} has no class '{source.class_name}'{did_you_mean(source.class_name, classes)}")
        return classes[source.class_name]
    own = {value for value in classes.values() if value.__module__ == module.__name__}
    return _only_class_among(own, source.kind, where)


def _only_class_among(own: set[type[Implementation]], kind: Kind, where: str) -> type[Implementation]:
    """Private classes and the bases of other classes are passed over."""
    own = {value for value in own if not value.__name__.startswith("_")} or own
    final = [value for value in own if not any(issubclass(other, value) for other in own - {value})]
    if not final:
        base = "ng_core.Environment" if kind == "resources_servers" else f"the base class of {kind}"
        raise UsageError(f"{where} defines no subclass of {base}")
    if len(final) > 1:
        names = sorted(value.__name__ for value in final)
        raise UsageError(f"{where} defines {' and '.join(names)}; choose one, as in {where}:{names[0]}")
    return final[0]


def load_function(code: str, what: str = "function") -> Callable[..., Any]:
    """What `file.py:name` names."""
    file, _, name = code.rpartition(":")
    members = vars(_import_file(Path(file)))
    functions: dict[str, Callable[..., Any]] = {name: value for name, value in members.items() if callable(value)}
    if name not in functions:
        raise UsageError(f"{display(Path(file))} has no {what} '{name}'{did_you_mean(name, functions)}")
    return functions[name]


def instance_of(code: str, base: type[Base]) -> Base:
    """Of the class that `file.py:Class` names."""
    found = load_function(code, "class")
    name = code.rpartition(":")[2]
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UsageError(f"{name} must be a subclass of ng_core.{base.__name__}")
    try:
        return found()
    except Exception as error:
        raise UsageError(f"{name}() failed: {type(error).__name__}: {error}") from None


def extras_of(config: ServerConfig) -> dict[str, str]:
    """Any environment may have MCP servers, also one whose own `extras` knows nothing of them."""
    if Capability.OFFERS_MCP_TOOLS in config.declared_capabilities():
        return config.extras() | {"mcp": "mcp"}
    return config.extras()


def missing_extras(config: ServerConfig, name: str) -> list[str]:
    needs = extras_of(config).items()
    return [missing_extra(extra, name) for extra, modules in needs if not all(map(find_spec, modules.split()))]


def claim_package_names() -> None:
    """Import our kind packages by location, so that a user's folder of the same name can't shadow them.

    The user's folder is searched after ours, so `from resources_servers.mine.rules import x` still works.
    """
    for folder in FOLDERS.values():
        init = PACKAGE_ROOT / folder / "__init__.py"
        if folder not in sys.modules and init.is_file():
            package = _execute(folder, init)
            if Path.cwd() != PACKAGE_ROOT:
                package.__path__.append(str(Path.cwd() / folder))


# The folder that is on the import path for an entrypoint's sake, with the modules that were loaded before it.
_user_folders: list[tuple[str, set[str]]] = []
# For each file that has been imported, the user's other modules that came with it.
modules_loaded_by: dict[str, dict[str, Path]] = {}


def _import_file(file: Path) -> ModuleType:
    forget_user_folder()
    if str(file.parent) not in sys.path and file.parent.name not in KIND_NAMES:
        # Last on the path: the file can import its neighbours, but they can't shadow a library.
        sys.path.append(str(file.parent))
        _user_folders.append((str(file.parent), set(sys.modules)))
    # With a parent module, pickle can find the file's classes, and one logger setting covers them all.
    sys.modules.setdefault(USER_PACKAGE, ModuleType(USER_PACKAGE))
    name = f"{USER_PACKAGE}.file_{zlib.crc32(bytes(file)):x}"
    before = {name, *sys.modules}
    try:
        # ng_dump_config's stdout must stay YAML, whatever the file prints.
        with contextlib.redirect_stdout(sys.stderr):
            module = _execute(name, file)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        where = f"{display(file)}:{lines[-1]}" if lines else display(file)
        kind = MissingImport if isinstance(error, ImportError) else UsageError
        raise kind(f"importing {where} failed: {type(error).__name__}: {error}") from None
    modules_loaded_by.setdefault(str(file), {}).update(loaded_since(before))
    return module


def forget_user_folder() -> None:
    """Two entrypoints may each have a neighbour of the same name, and validation imports both in one process."""
    if not _user_folders:
        return
    folder, loaded_before = _user_folders.pop()
    sys.path.remove(folder)
    neighbours = {path.stem for path in Path(folder).iterdir()}
    for name in sys.modules.copy().keys() - loaded_before:
        package = name.partition(".")[0]
        if package in neighbours:
            file = getattr(sys.modules[name], "__file__", None) or ""
            if file.startswith(f"{folder}/{package}"):
                del sys.modules[name]


def _execute(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ValueError("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
