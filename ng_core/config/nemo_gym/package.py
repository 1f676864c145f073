"""An installed NeMo Gym: where it is, and which of its files a path means. None of its code is imported."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ng_core.config.kinds import FOLDERS
from ng_core.config.paths import PACKAGE_ROOT, SHIPPED_CONFIGS, find_path
from ng_core.config.tree import Origin
from ng_core.protocol.errors import UsageError

SETTING = "nemo_gym_python"
_PROBE_SECONDS = 60
_PROBE = """
import importlib.metadata, importlib.util, json, sys, sysconfig
version = importlib.metadata.version("nemo-gym")
origin = importlib.util.find_spec("nemo_gym").origin
print(json.dumps([version, origin, sysconfig.get_path("purelib"), sys.prefix, sys.base_prefix]))
"""
_OUR_FOLDERS = (SHIPPED_CONFIGS, *(PACKAGE_ROOT / folder for folder in FOLDERS.values()))


@dataclass(frozen=True)
class Package:
    python: Path
    version: str
    # It holds `nemo_gym`, `resources_servers` and the other top-level folders.
    root: Path
    site_packages: Path
    # The virtual environment, and the Python that it was made from.
    prefixes: tuple[Path, ...]

    def holds(self, file: Path | None) -> bool:
        return file is not None and file.is_relative_to(self.root)

    def server_folder(self, name: str) -> Path:
        return self.root / "resources_servers" / name

    def find(self, name: str, origin: Origin) -> Path | None:
        """Like `find_path`. This package comes after the user's files, and before those that Rollmesh ships."""
        found = find_path(name, origin)
        theirs = self.root / name
        if os.path.isabs(name) or not os.path.exists(theirs) or (found and _is_ours(origin.file)):
            return found
        # Model servers are always ours, and so are their configs where we ship one.
        is_shadowed = _is_ours(found) and Path(name).parts[0] != "responses_api_models"
        return theirs.resolve() if found is None or is_shadowed else found


def find_package(python: str, beside: Path | None = None) -> Package:
    """`python` is looked for in the folder `beside`, and then as a shell would."""
    path = os.path.expanduser(python)
    found = (beside and shutil.which(beside / path)) or shutil.which(path)
    if not found:
        raise UsageError(f"there is no interpreter at '{python}'")
    # The last link stays, because it leads out of the virtual environment.
    return _ask(Path(found).parent.resolve() / Path(found).name)


@cache
def _ask(python: Path) -> Package:
    try:
        probe = subprocess.run(
            [python, "-I", "-c", _PROBE], stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = error.strerror if isinstance(error, OSError) else f"it gave no answer within {_PROBE_SECONDS} s"
        raise UsageError(f"{python} can't be run: {reason}") from None
    if b"PackageNotFoundError" in probe.stderr:
        fix = "name the python of a virtual environment that has the package nemo-gym"
        raise UsageError(f"NeMo Gym is not installed for {python}; {fix}")
    try:
        # A package's start-up hook may have printed something first.
        version, init_file, site_packages, *prefixes = json.loads(probe.stdout.strip().rpartition(b"\n")[2])
    except ValueError:
        said = probe.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UsageError(f"{python} did not say where NeMo Gym is (status {probe.returncode}): {said}") from None
    root = Path(init_file).parents[1].resolve()
    return Package(python, version, root, Path(site_packages), tuple(map(Path, prefixes)))


def _is_ours(file: Path | None) -> bool:
    return file is not None and any(map(file.is_relative_to, _OUR_FOLDERS))
