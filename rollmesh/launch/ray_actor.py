"""The Ray actor that holds servers' sockets and processes on a node. The launcher makes every decision.

It holds each process's lifeline, and Ray ends it when the launcher dies, so nothing outlives that.
"""

import contextlib
import json
import os
import select
import shutil
import socket
import subprocess
import threading
import time
from typing import IO, NamedTuple

from ng_core.jsontext import Json
from ng_core.lifeline import kill_group
from ng_core.protocol.errors import UsageError
from rollmesh.launch.layout import bind
from rollmesh.launch.orders import STOP_SIGNAL
from rollmesh.launch.process import command, with_variables
from rollmesh.tuning import raise_open_file_limit, relax_gc

_READ_SECONDS = 0.5
_LEASE_SECONDS = 60


class Setting(NamedTuple):
    """Where and with what a server's process runs."""

    python: str | None
    folder: str
    # Indexes into the GPUs that Ray has reserved here.
    gpus: tuple[int, ...]
    # The node's own variables win over the first of these, and the second win over the node's.
    defaults: dict[str, str]
    variables: dict[str, str]


class Output(NamedTuple):
    reports: bytes
    logs: bytes
    # Set once the process has ended.
    code: int | None


class ServerHost:
    def __init__(self) -> None:
        relax_gc()
        raise_open_file_limit()
        # Ray sets this to the actor's share of a CPU, which says nothing of what a server may use.
        os.environ.pop("OMP_NUM_THREADS", None)
        self._sockets: dict[str, socket.socket] = {}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._heard = time.monotonic()
        threading.Thread(target=self._end_when_cut_off, daemon=True).start()

    def address(self) -> str:
        import ray

        return str(ray.util.get_node_ip_address())

    def sees(self, path: str) -> bool:
        return os.path.isdir(path)

    def listen(self, name: str, key: str, host: str, port: int) -> int:
        """The socket stays open between a server's processes, so its address lasts as long as this node."""
        if name not in self._sockets:
            self._sockets[name] = bind(host, port, key)
        return int(self._sockets[name].getsockname()[1])

    def stop_listening(self, name: str) -> None:
        if sock := self._sockets.pop(name, None):
            sock.close()

    def start(self, name: str, orders: Json, setting: Setting) -> int:
        import ray

        # Ray names these as the node's own CUDA_VISIBLE_DEVICES does, but in no fixed order.
        ours = sorted(ray.get_runtime_context().get_accelerator_ids()["GPU"], key=lambda gpu: (len(gpu), gpu))
        environment = with_variables(setting.defaults | os.environ, setting.variables)
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(ours[index] for index in setting.gpus)
        descriptor = self._sockets[name].fileno()
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(
                command(setting.python, name),
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                cwd=setting.folder,
                env=environment,
                pass_fds=[descriptor],
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(
                f"{name}: the node at {self.address()} can't use {error.filename}: {error.strerror}"
            ) from None
        assert process.stdin
        self._heard = time.monotonic()
        self._processes[process.pid] = process
        with contextlib.suppress(OSError):  # It has exited already, and its log says why.
            process.stdin.write(json.dumps(orders | {"socket_fd": descriptor}).encode() + b"\n")
            process.stdin.flush()
        return process.pid

    def read(self, pid: int) -> Output:
        """What the process has written since the last call. It waits a moment for something."""
        process = self._processes[pid]
        self._heard = time.monotonic()
        assert process.stdin and process.stdout and process.stderr
        code = process.poll()
        ready, _, _ = select.select([process.stdout, process.stderr], [], [], _READ_SECONDS if code is None else 0)

        def take(stream: IO[bytes]) -> bytes:
            return os.read(stream.fileno(), 2**20) if stream in ready else b""

        output = Output(take(process.stdout), take(process.stderr), code)
        if code is not None:
            kill_group(pid)
            with contextlib.suppress(OSError), self._processes.pop(pid):  # This closes its pipes.
                pass
        return output

    def terminate(self, pid: int) -> None:
        if process := self._processes.get(pid):
            process.send_signal(STOP_SIGNAL)

    def kill(self, pid: int) -> None:
        if pid in self._processes:
            kill_group(pid)

    def clear(self, state_dir: str) -> None:
        for pid in list(self._processes):
            kill_group(pid)
        shutil.rmtree(state_dir, ignore_errors=True)

    def _end_when_cut_off(self) -> None:
        """Ray can take minutes to end an actor that has lost its launcher or its node's raylet."""
        raylet = os.getppid()
        while os.getppid() == raylet:
            time.sleep(1)
            for pid in list(self._processes) if time.monotonic() - self._heard > _LEASE_SECONDS else ():
                kill_group(pid)
        os._exit(1)
