"""A sandbox that nothing can enter from outside. Its first process starts the others, on named pipes."""

import asyncio
import itertools
import os
import shlex
from abc import ABC, abstractmethod
from pathlib import Path

from ng_core.protocol.errors import bad_request
from resources_servers.hosting.sandbox_wire import broken
from resources_servers.sandbox.box import Pipes
from resources_servers.sandbox.shell import PATIENCE

PIPES = "/run/pipes"
READY = b"ready\n"
_NAME_LOCALHOST = "test -e /etc/hosts || echo 127.0.0.1 localhost sandbox >/etc/hosts"
# With job control, a background job does not ignore SIGINT.
_OBEY = "exec &>/dev/null; set -m; trap '' TERM HUP; while read -r line; do eval \"$line\"; done"
FIRST_PROCESS = f"{_NAME_LOCALHOST}; echo ready; {_OBEY}"


class PipedBox(ABC):
    # It is mounted at PIPES.
    folder: Path

    def __init__(self) -> None:
        self._numbers = itertools.count()

    @abstractmethod
    def tell_first_process(self, line: bytes) -> None: ...

    @abstractmethod
    async def require_present(self) -> None: ...

    async def spawn(self, argv: list[str], user: str | None, workdir: str | None) -> Pipes:
        await self.require_present()
        loop = asyncio.get_running_loop()
        reader = asyncio.StreamReader()
        number = next(self._numbers)
        files = []
        for name, flags in ((f"{number}.in", os.O_RDWR), (f"{number}.out", os.O_RDONLY)):
            path = self.folder / name
            os.mkfifo(path)
            path.chmod(0o666)
            files.append(os.fdopen(os.open(path, flags | os.O_NONBLOCK), "r+b" if flags else "rb", 0))
        unsent = bytearray()

        def flush() -> None:
            del unsent[: files[0].write(unsent[:65536]) or 0]
            if not unsent:
                loop.remove_writer(files[0])

        def write(data: bytes) -> None:
            unsent.extend(data)
            loop.add_writer(files[0], flush)

        def close() -> None:
            if not files[0].closed:
                loop.remove_writer(files[0])
                files[0].close()
                incoming.close()

        incoming, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), files[1])
        # The first process reads a line at a time, so no word may hold a line break.
        words = " ".join(shlex.quote(word).replace("\n", "'$'\\n''") for word in argv)
        start = f"{{ trap - TERM HUP; exec {words}; }} <{PIPES}/{number}.in &>{PIPES}/{number}.out & disown\n"
        self.tell_first_process(os.fsencode(start))
        return Pipes(lambda: reader.read(2**18), write, close)

    async def spawn_beside(self, argv: list[str]) -> Pipes:
        raise bad_request("with bubblewrap, only a sandbox that was created with `examined` can have a relay")

    async def upload(self, path: str, archive: bytes) -> None:
        script = f'head -c {len(archive)} | tar -xz --no-same-owner -C "$0" && echo done'
        if (output := await self.talk(script, path, archive)) != b"done\n":
            raise broken(f"can't write in {path}: {output!r}")

    async def download(self, path: str, max_bytes: int) -> bytes | None:
        return await self.talk('test -f "$0" && tar -c "$0" 2>/dev/null', path, b"", max_bytes) or None

    async def set_network(self, enabled: bool) -> None:  # noqa: B027
        """It stays off. The only network on offer is the host's own, where the mesh lets its own user in."""

    async def talk(self, script: str, path: str, data: bytes = b"", max_bytes: int = 10_000) -> bytes | None:
        """What a script prints that gets the path as `$0` and the data as input. None if that is too long."""
        pipes = await self.spawn(["bash", "-c", script, path], None, None)
        output = bytearray()
        try:
            pipes.write(data)
            async with asyncio.timeout(PATIENCE):
                while len(output) <= max_bytes and (chunk := await pipes.read()):
                    output += chunk
        except TimeoutError:
            raise broken("the sandbox does not answer") from None
        finally:
            pipes.close()
        return bytes(output) if len(output) <= max_bytes else None
