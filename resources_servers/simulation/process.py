"""The server's end of one simulator's process."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from typing import Any

from ng_core.jsontext import Json
from ng_core.lifeline import kill_group, kill_on_close
from resources_servers.simulation.config import SimulatorConfig
from resources_servers.simulation.worker import LENGTH, encode

_COMMAND = (sys.executable, "-P", "-u", "-m", "resources_servers.simulation.worker")
# The processes share the cores, so each library in them would only lose by a thread for every core.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_POLL_SECONDS = 0.05


class ProcessFailure(Exception):
    """Its text is the whole cause."""


class SimulatorProcess:
    """It has a process group of its own, which ends with the server even after a `kill -9`."""

    def __init__(self, factory: str, config: SimulatorConfig, size: int) -> None:
        # How many environments it has, and the options of their last reset.
        self.size = size
        self.options: Json | None = None
        self._unsent = encode(sys.path) + encode((factory, config))
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        lifeline, held = os.pipe()
        self._held = os.fdopen(held, "wb")
        with theirs, os.fdopen(lifeline, "rb"):
            self._process = subprocess.Popen(
                [*_COMMAND, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env=_ONE_THREAD | dict(os.environ),
                pass_fds=(theirs.fileno(), lifeline),
                start_new_session=True,
            )
            kill_on_close(lifeline, self._process.pid)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def call(self, method: str, *arguments: object, timeout: float | None) -> Any:
        """After a ProcessFailure or a cancellation, the process is only good for `end`."""
        try:
            async with asyncio.timeout(timeout):
                result, error = await self._exchange(encode((method, arguments)))
        except TimeoutError:
            raise ProcessFailure(f"its process gave no answer within {timeout:g} s (process_timeout)") from None
        if error:
            raise ProcessFailure(error)
        return result

    async def end(self) -> None:
        """Kill it, and wait until its memory is free."""
        self.kill()
        await self._exit_status()
        self._socket.close()

    def kill(self) -> None:
        if self.is_alive:
            kill_group(self._process.pid)
        self._held.close()

    async def _exchange(self, message: bytes) -> Any:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(ConnectionError):
            await loop.sock_sendall(self._socket, self._unsent + message)
            self._unsent = b""
            (size,) = LENGTH.unpack(await self._read(LENGTH.size))
            return pickle.loads(await self._read(size))
        status = await self._exit_status()
        how = f"of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
        raise ProcessFailure(f"its process died {how}")

    async def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self._socket, rest)):
                raise ConnectionResetError
            rest = rest[count:]
        return data

    async def _exit_status(self) -> int:
        while (status := self._process.poll()) is None:
            await asyncio.sleep(_POLL_SECONDS)
        return status
