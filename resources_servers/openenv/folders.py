"""What an environment's folder says about it, without importing it."""

from importlib.util import find_spec
from pathlib import Path

import yaml

from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError

_USUAL_APP = "server.app:app"
# These of OpenEnv's own execute what the model writes, and rely on their container to confine it.
_RUN_CODE = {"coding", "git", "julia", "kernrl", "repl", "tbench2"}


def installed_folder(package: str) -> Path | None:
    """None if there is no such package, or if it is no environment."""
    spec = find_spec(package)
    folders = map(Path, (spec and spec.submodule_search_locations) or ())
    return next(filter(is_environment, folders), None)


def is_environment(folder: Path) -> bool:
    return (folder / "server/app.py").is_file() or (folder / "openenv.yaml").is_file()


def runs_the_models_code(folder: Path) -> bool:
    names = (folder.name, str(_manifest(folder).get("name")))
    return any(name.removesuffix("_env") in _RUN_CODE for name in names)


def app_of(folder: Path) -> str:
    """Its ASGI app as `module:name`, with the module counted from the folder."""
    return str(_manifest(folder).get("app") or _USUAL_APP).removeprefix(f"envs.{folder.name}.")


def _manifest(folder: Path) -> Json:
    file = folder / "openenv.yaml"
    try:
        manifest = yaml.safe_load(file.read_bytes()) if file.is_file() else {}
    except yaml.YAMLError as error:
        raise UsageError(f"{file} is not valid YAML: {error}") from None
    return manifest if isinstance(manifest, dict) else {}
