"""Keeps other people's clients away from their makers' services."""

import contextlib

from tests.support.network import only_loopback
from tests.support.project import REPOSITORY, Project

_NO_CALLS_HOME = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


@contextlib.contextmanager
def offline_project(folder):
    """Its commands reach only loopback, so whatever they need must have been installed or downloaded before."""
    with only_loopback(), Project(folder) as project:
        project.env |= _NO_CALLS_HOME | {"HOME": str(folder), "PYTHONPATH": str(REPOSITORY)}
        yield project
