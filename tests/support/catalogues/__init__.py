"""Interpreters for libraries that pin versions against ours. Each has its requirements in a file beside this one."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.products import find_python_313
from tests.support.project import REPOSITORY

UV = [Path(sys.executable).with_name("uv"), "--quiet"]


def interpreter_with(name, *, base=lambda: sys.executable, with_rollmesh=True):
    """A Python with the packages of `NAME.txt`, installed at its first use from the one that `base` gives."""
    requirements = Path(__file__).with_name(f"{name}.txt")
    home = REPOSITORY / ".cache/catalogues" / name
    home.parent.mkdir(parents=True, exist_ok=True)
    python = home / "bin/python"
    installed = home / "installed"
    with open(home.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (python.exists() and installed.exists() and installed.read_text() == requirements.read_text()):
            subprocess.run([*UV, "venv", "--clear", "--python", base(), home], check=True)
            packages = ["--requirements", requirements, *(["--editable", REPOSITORY] if with_rollmesh else [])]
            subprocess.run([*UV, "pip", "install", "--compile-bytecode", "--python", python, *packages], check=True)
            installed.write_text(requirements.read_text())
    return python


def python_312():
    """Or a newer one."""
    try:
        return sys.executable if (3, 12) <= sys.version_info < (3, 15) else find_python_313(None)
    except SystemExit:
        reason = "this needs Python 3.12 or newer: install python3.13 or micromamba"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
