"""Where the files that a config names are looked for."""

import os
from pathlib import Path

from ng_core.config.kinds import FOLDERS, KIND_NAMES, RENAMED
from ng_core.config.tree import Origin
from ng_core.protocol.errors import nearest

PACKAGE_ROOT = Path(__file__).resolve().parents[2]
_IN_WHEEL = PACKAGE_ROOT / "ng_core" / "shipped_configs"
SHIPPED_CONFIGS = _IN_WHEEL if _IN_WHEEL.is_dir() else PACKAGE_ROOT / "configs"


def find_path(name: str | Path, origin: Origin) -> Path | None:
    """Look beside the file that names it, then in the working folder, then among the shipped files."""
    return next((path.resolve() for path in _candidates(name, origin) if os.path.exists(path)), None)


def not_found(name: str, origin: Origin) -> str:
    beside = "beside this file, " if origin.file else ""
    folders = {path.parent for path in _candidates(name, origin) if os.path.isdir(path.parent)}
    match = nearest(Path(name).name, [entry.name for folder in folders for entry in folder.glob("*")])
    if "," in name:
        hint = '; several files need brackets: "+config_paths=[a.yaml,b.yaml]"'
    elif match:
        hint = f"; did you mean '{Path(name).parent / match}'?"
    elif not folders and Path(name).parts[:1] == ("resources_servers",):
        hint = "; for one of NeMo Gym's files, name its interpreter with +nemo_gym_python=PATH"
    else:
        hint = ""
    return f"'{name}' is not {beside}in the working folder or among the shipped files{hint}"


def _candidates(name: str | Path, origin: Origin) -> list[Path]:
    path = Path(name if "\0" in str(name) else os.path.expanduser(name))
    if path.is_absolute():
        return [path]
    if not path.parts:
        return [origin.file.parent if origin.file else path]
    first, *rest = path.parts
    spellings = [path]
    if kind := KIND_NAMES.get(first):
        spellings += [Path(folder, *rest) for folder in (kind, FOLDERS[kind])]
        shipped = PACKAGE_ROOT.joinpath(FOLDERS[kind], *(RENAMED.get(part, part) for part in rest))
    else:
        shipped = SHIPPED_CONFIGS.joinpath(*rest) if first == "configs" else SHIPPED_CONFIGS / path
    folders = [origin.file.parent, Path.cwd()] if origin.file else [Path.cwd()]
    return [*(folder / spelling for folder in folders for spelling in spellings), shipped]
