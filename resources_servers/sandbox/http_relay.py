"""The server's side of a sandbox's relay: it starts `http_listener.py` beside the sandbox, and trades lines with it."""

import asyncio
import contextlib
from pathlib import Path

from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from resources_servers.hosting.sandbox_wire import ReplyPiece
from resources_servers.sandbox.box import Box, Pipes
from resources_servers.sandbox.shell import PATIENCE

_LISTENER = Path(__file__).with_name("http_listener.py").read_text()


class HttpRelay:
    port: int

    def __init__(self, pipes: Pipes) -> None:
        self._pipes = pipes
        self._unread = bytearray()
        self._one_reader = asyncio.Lock()
        self._closed = False

    @classmethod
    async def open(cls, box: Box, max_body_bytes: int) -> "HttpRelay":
        relay = cls(await box.spawn_beside(["python3", "-I", "-S", "-c", _LISTENER, str(max_body_bytes)]))
        try:
            line = b"it does not answer"
            with contextlib.suppress(TimeoutError):
                line = await asyncio.wait_for(relay._read_line(), PATIENCE)
            if not line.isdigit():
                raise _failed("did not start, which needs python3 in default_image or, with bubblewrap, in /usr", line)
        except BaseException:
            relay.close()
            raise
        relay.port = int(line)
        return relay

    async def next_call(self) -> bytes:
        """A `RelayedCall`, as JSON."""
        async with self._one_reader:
            line = await self._read_line()
        if not (line.startswith(b"{") and line.endswith(b"}")):
            raise _failed("has ended", line)
        return line

    def reply(self, piece: ReplyPiece) -> None:
        if not self._closed:
            self._pipes.write(piece.model_dump_json(exclude={"id"}).encode() + b"\n")

    def close(self) -> None:
        self._closed = True
        self._pipes.close()

    async def _read_line(self) -> bytes:
        """At the end of the output, it is whatever is left."""
        searched = 0
        while self._unread.find(b"\n", searched) < 0 and (chunk := await self._pipes.read()):
            searched = len(self._unread)
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return bytes(line)


def _failed(what: str, output: bytes) -> MeshError:
    reason = output[:500].decode(errors="replace")
    return MeshError(ErrorType.SANDBOX_FAILED, f"the sandbox's relay {what}: {reason}".removesuffix(": "))
