"""Sandboxes without Docker: the host's programs, read-only, over a root in memory, with no network."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, state_lost
from resources_servers.hosting.sandbox_wire import Spec, broken
from resources_servers.sandbox.host_view import hiding_arguments, system_arguments
from resources_servers.sandbox.piped_box import FIRST_PROCESS, PIPES, READY, PipedBox

_NOBODY = 65534
_MB = 2**20


def workdir_of(spec: Spec) -> str:
    return spec.workdir or "/app"


def variables_of(spec: Spec) -> dict[str, str]:
    return {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"} | spec.environment


def memory_folder(spec: Spec, path: str) -> list[str]:
    assert spec.disk_mb and spec.memory_mb
    return ["--size", str(min(spec.disk_mb, spec.memory_mb) * _MB), "--tmpfs", path]


def common_arguments(spec: Spec, pipes: str) -> list[str]:
    """They follow those that mount the root."""
    argv = ["--unshare-user", "--die-with-parent", "--new-session", "--dir", "/tmp", *system_arguments()]
    argv += ["--dev", "/dev", "--size", str(64 * _MB), "--tmpfs", "/dev/shm", "--remount-ro", "/dev"]
    argv += ["--ro-bind", pipes, PIPES, "--dir", workdir_of(spec), "--chdir", workdir_of(spec), "--clearenv"]
    return argv + [word for name, value in variables_of(spec).items() for word in ("--setenv", name, value)]


class BubblewrapBox(PipedBox):
    def __init__(
        self, spec: Spec, max_processes: int, inner_roots: tuple[str, ...] = (), mounts: tuple[str, ...] = ()
    ) -> None:
        """With `inner_roots`, it runs only our own commands, which make sandboxes inside it on those folders."""
        super().__init__()
        self.spec = spec
        self._max_processes = max_processes
        self._inner_roots = inner_roots
        self._mounts = mounts
        self._process: subprocess.Popen[bytes] | None = None

    async def start(self) -> None:
        spec = self.spec
        assert spec.memory_mb
        self.folder = Path(tempfile.mkdtemp(prefix="rollmesh_sandbox_"))
        # Root is exempt from the limit on processes.
        user = _NOBODY if os.geteuid() == 0 else None
        os.chown(self.folder, user or -1, -1)
        argv = ["bwrap", "--unshare-all", "--as-pid-1", "--hostname", "sandbox", *memory_folder(spec, "/")]
        argv += ["--proc", "/proc", *common_arguments(spec, str(self.folder)), *hiding_arguments(spec.hidden)]
        argv += self._mounts
        argv += [word for root in self._inner_roots for word in memory_folder(spec, root)]
        argv += [] if self._inner_roots else ["--disable-userns", "nice"]
        limits = f"ulimit -u {self._max_processes} -d {spec.memory_mb * 1024} -c 0"
        self._process = subprocess.Popen(
            [*argv, "bash", "-c", f"{limits}; {FIRST_PROCESS}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            user=user,
            group=user,
            extra_groups=[] if user else None,
        )
        assert self._process.stdout
        if (output := await asyncio.to_thread(self._process.stdout.readline)) != READY:
            raise MeshError(
                ErrorType.SANDBOX_FAILED,
                f"bubblewrap did not start: {output.decode(errors='replace').strip()}",
                retryable=False,
            )

    def tell_first_process(self, line: bytes) -> None:
        assert self._process and self._process.stdin
        self._process.stdin.write(line)

    async def over_limit(self) -> str | None:
        """The kernel limits each process, but not their sum."""
        assert self._process and self.spec.memory_mb
        pages = 0
        pid = self._process.pid
        with contextlib.suppress(OSError):
            first = Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()
            for path in Path(f"/proc/{first}/root/proc").glob("[0-9]*/statm") if first else ():
                with contextlib.suppress(OSError):
                    _, resident, shared, *_ = map(int, path.read_text().split())
                    pages += resident - shared
        over = pages * os.sysconf("SC_PAGE_SIZE") > self.spec.memory_mb * _MB
        return f"it used more than {self.spec.memory_mb} MB of memory" if over else None

    async def require_present(self) -> None:
        assert self._process
        if (status := self._process.poll()) is not None:
            # Only bubblewrap itself is out of the reach of what runs inside.
            raise state_lost("the sandbox was killed") if status < 0 else broken("the sandbox has ended")

    async def remove(self) -> None:
        if process := self._process:
            process.kill()
            await asyncio.to_thread(process.communicate)
        shutil.rmtree(self.folder, ignore_errors=True)
