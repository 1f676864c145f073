"""Command-line agents for `command_agent`: one that follows a script, and real ones in folders of their own."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.catalogues import UV
from tests.support.project import REPOSITORY

HERE = Path(__file__).parent


def installed(name):
    """A folder with a Python of its own and the packages of `NAME.txt`, so that it works in any image."""
    requirements = HERE / f"{name}.txt"
    home = REPOSITORY / ".cache/harnesses" / name
    home.parent.mkdir(parents=True, exist_ok=True)
    stamp = home / "installed"
    with open(home.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (stamp.exists() and stamp.read_text() == requirements.read_text()):
            if not shutil.which("micromamba"):
                (pytest.fail if os.environ.get("CI") else pytest.skip)("needs micromamba")
            shutil.rmtree(home, ignore_errors=True)
            channel = ["--override-channels", "--channel", "conda-forge"]
            subprocess.run(["micromamba", "create", "-q", "-y", "-p", home, *channel, "python=3.12"], check=True)
            options = ["--compile-bytecode", "--python", home / "bin/python", "--requirements", requirements]
            subprocess.run([*UV, "pip", "install", *options], check=True)
            stamp.write_text(requirements.read_text())
    return home
