"""Interpreters that have the real NeMo Gym. They are apart from the benchmark's, which must stay as it is."""

import contextlib
import os

import psutil
import pytest

from benchmarks.products import find_python_313
from tests.support.catalogues import interpreter_with


def nemo_gym_python(name="nemo_gym"):
    """For `+nemo_gym_python`. It is installed at its first use; `nemo_gym_all` has its servers' own packages too."""
    return interpreter_with(name, base=_python_313, with_rollmesh=False)


def config_of(server, file=None):
    """The path that NeMo Gym's docs give for a server's config."""
    return f"resources_servers/{server}/configs/{file or server}.yaml"


def foreign_processes(command):
    """NeMo Gym's own processes among those that a command has started."""
    found = []
    for process in command.descendants():
        with contextlib.suppress(psutil.Error):
            if any(word.endswith("nemo_gym/standalone/serve.py") for word in process.cmdline()):
                found.append(process)
    return found


def _python_313():
    try:
        return find_python_313(None)
    except SystemExit:
        reason = "NeMo Gym needs Python 3.13: install python3.13 or micromamba"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
