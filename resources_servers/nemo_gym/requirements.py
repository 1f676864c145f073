"""The packages that one of NeMo Gym's servers lists, and that its interpreter lacks."""

import re
import tomllib
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from ng_core.config.nemo_gym.package import Package

_NAME = re.compile(r"[A-Za-z0-9][\w.-]*")
# Several servers list it for the scripts that prepare their data.
_NOT_FOR_SERVING = {"tiktoken"}


def missing_requirements(package: Package, server: str) -> list[str]:
    """Each is written as pip takes it. Versions are not compared."""
    present = _installed(package.site_packages) | _NOT_FOR_SERVING
    return [line for line in _requirements(package.server_folder(server)) if _name_in(line) not in present]


def _requirements(folder: Path) -> list[str]:
    lines: list[str] = []
    if (listed := folder / "requirements.txt").is_file():
        lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in listed.read_text().splitlines()]
    elif (project := folder / "pyproject.toml").is_file():
        lines = tomllib.loads(project.read_text()).get("project", {}).get("dependencies", [])
    # The lines with options install NeMo Gym itself.
    return [line for line in lines if _NAME.match(line)]


@cache
def _installed(site_packages: Path) -> set[str]:
    return {_name_in(each.name) for each in distributions(path=[str(site_packages)])}


def _name_in(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", _NAME.findall(requirement)[0]).lower()
