"""The processes of engines and ranks, and the stand-in for SGLang that really samples."""

import contextlib
import sys
from dataclasses import dataclass

import psutil

from tests.support.models import SUPPORT
from tests.support.project import alive, wait_for

STAND_IN = SUPPORT / "cpu_stand_in.py"


def stand_in_environment(project):
    return {"STAND_IN_HOLDS": str(project.folder), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


def stand_in_fields(project):
    """What launches it in place of the real one."""
    python = project.write("python", f'#!/bin/sh\nexec {sys.executable} {STAND_IN} "$@"\n')
    python.chmod(0o755)
    return {"launch": True, "engine_python": str(python), "engine_env": stand_in_environment(project)}


def running_under(command, word):
    """The live processes that have this word in their command line."""
    found = []
    for process in command.descendants():
        with contextlib.suppress(psutil.Error):
            found += [process] if word in process.cmdline() else []
    return alive(found)


@dataclass(frozen=True)
class Engine:
    port: int
    front_end: psutil.Process

    @property
    def scheduler(self):
        def find():
            # SGLang names its children, and the stand-in has only the one.
            children = self.front_end.children()
            is_stand_in = str(STAND_IN) in self.front_end.cmdline()
            return [child for child in children if is_stand_in or "scheduler" in " ".join(child.cmdline())]

        return wait_for(find)[0]


def engines_under(command):
    """Those that listen, by their ports."""
    engines = []
    for process in running_under(command, "sglang.launch_server"):
        with contextlib.suppress(psutil.Error, ValueError):
            port = int(process.cmdline()[process.cmdline().index("--port") + 1])
            if any(c.status == psutil.CONN_LISTEN and c.laddr.port == port for c in process.net_connections()):
                engines.append(Engine(port, process))
    return sorted(engines, key=lambda engine: engine.port)
