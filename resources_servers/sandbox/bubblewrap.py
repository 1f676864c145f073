"""Sandboxes without Docker: the host's /usr, read-only, over a root in memory, with no network."""

import asyncio
import contextlib
import itertools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from ng_core.protocol.errors import MeshError, state_lost
from resources_servers.hosting.sandbox_wire import Spec, broken
from resources_servers.sandbox.box import Pipes
from resources_servers.sandbox.shell import PATIENCE

_FROM_THE_HOST = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_NOBODY, _PIPES, _MB = 65534, "/run/pipes", 2**20


class BubblewrapBox:
    """Nothing can enter it from outside, so its first process starts the others, on named pipes."""

    def __init__(self, spec: Spec, max_processes: int) -> None:
        self._spec, self._max_processes = spec, max_processes
        self._process: subprocess.Popen[bytes] | None = None
        self._numbers = itertools.count()

    async def start(self) -> None:
        spec, self._folder = self._spec, Path(tempfile.mkdtemp(prefix="rollmesh_sandbox_"))
        assert spec.disk_mb and spec.memory_mb
        # Root is exempt from the limit on processes.
        user = _NOBODY if os.geteuid() == 0 else None
        os.chown(self._folder, user or -1, -1)
        workdir, size = spec.workdir or "/app", ["--size", str(min(spec.disk_mb, spec.memory_mb) * _MB)]
        argv = ["bwrap", "--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent", "--new-session"]
        argv += ["--as-pid-1", "--hostname", "sandbox", *size, "--tmpfs", "/", "--dir", "/tmp", "--dir", workdir]
        argv += [word for path in _FROM_THE_HOST for word in ("--ro-bind-try", path, path)]
        argv += ["--proc", "/proc", "--dev", "/dev", "--size", str(64 * _MB), "--tmpfs", "/dev/shm"]
        argv += ["--remount-ro", "/dev", "--ro-bind", str(self._folder), _PIPES, "--chdir", workdir, "--clearenv"]
        variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"} | spec.environment
        argv += [word for name, value in variables.items() for word in ("--setenv", name, value)]
        # With job control, a background job does not ignore SIGINT.
        first = f"ulimit -u {self._max_processes} -d {spec.memory_mb * 1024} -c 0; echo ready; exec &>/dev/null; "
        first += "set -m; trap '' TERM HUP; while read -r line; do eval \"$line\"; done"
        self._process = subprocess.Popen(
            [*argv, "nice", "bash", "-c", first],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            user=user,
            group=user,
            extra_groups=[] if user else None,
        )
        assert self._process.stdout
        if (said := await asyncio.to_thread(self._process.stdout.readline)) != b"ready\n":
            raise MeshError("sandbox_failed", f"bubblewrap did not start: {said.decode(errors='replace').strip()}")

    async def spawn(self, argv: list[str], user: str | None, workdir: str | None) -> Pipes:
        assert self._process and self._process.stdin
        await self.require_present()
        loop, reader, number, files = asyncio.get_running_loop(), asyncio.StreamReader(), next(self._numbers), []
        for name, flags in ((f"{number}.in", os.O_RDWR), (f"{number}.out", os.O_RDONLY)):
            os.mkfifo(path := self._folder / name)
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
        start = (
            f"{{ trap - TERM HUP; exec {shlex.join(argv)}; }} <{_PIPES}/{number}.in &>{_PIPES}/{number}.out & disown"
        )
        self._process.stdin.write(start.encode() + b"\n")
        return Pipes(lambda: reader.read(2**18), write, close)

    async def upload(self, path: str, archive: bytes) -> None:
        script = f'head -c {len(archive)} | tar -xz --no-same-owner -C "$0" && echo done'
        if (said := await self._talk(script, path, archive, 10_000)) != b"done\n":
            raise broken(f"can't write in {path}: {said!r}")

    async def download(self, path: str, max_bytes: int) -> bytes | None:
        return await self._talk('test -f "$0" && tar -c "$0" 2>/dev/null', path, b"", max_bytes) or None

    async def set_network(self, enabled: bool) -> None:
        """It stays off. The only network on offer is the host's own, where the mesh listens without a token."""

    async def over_limit(self) -> str | None:
        """The kernel limits each process, but not their sum."""
        assert self._process and self._spec.memory_mb
        pages, pid = 0, self._process.pid
        with contextlib.suppress(OSError):
            first = Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()
            for path in Path(f"/proc/{first}/root/proc").glob("[0-9]*/statm") if first else ():
                with contextlib.suppress(OSError):
                    _, resident, shared, *_ = map(int, path.read_text().split())
                    pages += resident - shared
        over = pages * os.sysconf("SC_PAGE_SIZE") > self._spec.memory_mb * _MB
        return f"it used more than {self._spec.memory_mb} MB of memory" if over else None

    async def require_present(self) -> None:
        assert self._process
        if (status := self._process.poll()) is not None:
            # Only bubblewrap itself is out of the reach of what runs inside.
            raise state_lost("the sandbox was killed") if status < 0 else broken("the sandbox has ended")

    async def remove(self) -> None:
        if process := self._process:
            process.kill()
            await asyncio.to_thread(process.communicate)
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _talk(self, script: str, path: str, data: bytes, max_bytes: int) -> bytes | None:
        pipes, said = await self.spawn(["bash", "-c", script, path], None, None), bytearray()
        try:
            pipes.write(data)
            async with asyncio.timeout(PATIENCE):
                while len(said) <= max_bytes and (chunk := await pipes.read()):
                    said += chunk
        except TimeoutError:
            raise broken("the sandbox does not answer") from None
        finally:
            pipes.close()
        return bytes(said) if len(said) <= max_bytes else None
