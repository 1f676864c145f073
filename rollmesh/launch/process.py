"""One run of a server's process: what its supervisor needs of it, and how it starts on this machine."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import Mapping
from typing import Protocol, Self

from ng_core.lifeline import kill_group
from rollmesh.launch.orders import STOP_SIGNAL, Orders

MAX_LINE = 1024 * 1024
_SEARCH_PATHS = (
    "PATH",
    "PYTHONPATH",
    "LD_LIBRARY_PATH",
    "LIBRARY_PATH",
    "CPATH",
    "CMAKE_PREFIX_PATH",
    "PKG_CONFIG_PATH",
)


class Process(Protocol):
    pid: int
    reports: asyncio.StreamReader
    logs: asyncio.StreamReader

    async def wait(self) -> str:
        """How it ended, in words that follow its name."""

    def terminate(self) -> None:
        """Ask it to stop."""

    def kill(self) -> None:
        """End it, with whatever it has started."""

    def close(self) -> None: ...


def command(python: str | None, name: str) -> list[str]:
    # -P keeps the working folder off the import path. The last argument is only for `ps`.
    return [python or sys.executable, "-P", "-u", "-m", "rollmesh.launch.child", name]


def with_variables(environment: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """They replace the machine's own, but a search path goes before the one that is there."""
    extended = [name for name in _SEARCH_PATHS if variables.get(name) and environment.get(name)]
    return {**environment, **variables} | {name: variables[name] + os.pathsep + environment[name] for name in extended}


def ending(code: int) -> str:
    return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"


class LocalProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process = process
        self._lifeline = process.stdin
        self.pid = process.pid
        self.reports = process.stdout
        self.logs = process.stderr

    @classmethod
    async def start(cls, python: str | None, name: str, orders: Orders, environment: dict[str, str]) -> Self:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *command(python, name),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=with_variables(os.environ, environment),
            pass_fds=[orders.socket_fd],
            start_new_session=True,
            limit=MAX_LINE,
        )
        started = cls(process)
        with contextlib.suppress(RuntimeError, OSError):  # It has exited already, and its log says why.
            started._lifeline.write(json.dumps(orders.model_dump()).encode() + b"\n")
        return started

    async def wait(self) -> str:
        return ending(await self._process.wait())

    def terminate(self) -> None:
        self._process.send_signal(STOP_SIGNAL)

    def kill(self) -> None:
        kill_group(self.pid)

    def close(self) -> None:
        self._lifeline.close()
