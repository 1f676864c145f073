"""The server's side of the games' processes."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys

from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, state_lost
from resources_servers.textarena.wire import LENGTH, Broken, Move, Outcome, Overrun, Reply, Start, Turn, encode

_COMMAND = (sys.executable, "-P", "-m", "resources_servers.textarena.worker")
# Games go through sets of strings, whose order must follow from the seed. BLAS threads don't survive a fork.
_VARIABLES = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}


class GameProcess:
    """One game. It ends when this is closed."""

    def __init__(self, game: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._game = game
        self._reader = reader
        self._writer = writer

    async def send(self, message: Start | Move) -> Turn | Outcome | Overrun:
        try:
            self._writer.write(encode(message))
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            reply: Reply = pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, OSError, RuntimeError):  # The last is uvloop's word for a closed socket.
            raise state_lost(f"the process of {self._game} has died") from None
        if isinstance(reply, Broken):
            raise MeshError(ErrorType.ENVIRONMENT_ERROR, f"{self._game} can't be played: {reply.why}")
        return reply

    def close(self) -> None:
        self._writer.close()


class ForkServer:
    """The process that forks the games. It starts when it is needed, and again after it has died."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._sending = asyncio.Lock()

    async def fork(self, game: str) -> GameProcess:
        async with self._sending:
            ours, theirs = socket.socketpair()
            with theirs:
                try:
                    await asyncio.to_thread(socket.send_fds, self._running(), [b"."], [theirs.fileno()])
                except OSError as error:
                    ours.close()
                    raise state_lost(f"the process of {game} could not be started: {error}") from None
        return GameProcess(game, *await asyncio.open_unix_connection(sock=ours))

    def close(self) -> None:
        if self._process and self._control:
            self._control.close()
            self._process.kill()
            self._process.wait()

    def _running(self) -> socket.socket:
        if not (self._control and self._process and self._process.poll() is None):
            self.close()
            self._control, theirs = socket.socketpair()
            with theirs:
                # Some games print their state at every move.
                self._process = subprocess.Popen(
                    _COMMAND, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=os.environ | _VARIABLES
                )
        return self._control
