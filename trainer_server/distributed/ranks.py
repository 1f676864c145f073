"""The learner as several processes, which torchrun starts. Each gets every order, and they carry it out together."""

import contextlib
import logging
import os
import pickle
import secrets
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ng_core.config.settings import LOOPBACK
from ng_core.jsontext import Json, dumps, loads
from ng_core.lifeline import kill_group, kill_on_close
from ng_core.protocol.errors import RunError, UsageError
from trainer_server.backends.base import Form
from trainer_server.config import TrainerConfig

logger = logging.getLogger(__name__)
INVITATION_VARIABLE = "NG_RANKS"
_JOIN_SECONDS = 900
# How long a rank may lag behind the others, as when it loads or writes a large model.
LAG_SECONDS = 1800
# Each rank has a line for orders. It and each torchrun have one on which nothing is said, whose closing kills them.
ORDERS, LIFELINE = b"o", b"l"


@dataclass(frozen=True)
class Invitation:
    """How a node's ranks reach the trainer. It is good for one start."""

    host: str
    port: int
    store_port: int
    key: str
    ranks: int
    nodes: int
    # Where the ranks of a single node find each other. Anyone who reaches torchrun's store could pose as one there.
    meeting_place: str | None

    def connect(self, purpose: bytes) -> Connection:
        connection = socket.create_connection((self.host, self.port))
        _keep_alive(connection)
        connection.sendall(self.key.encode() + purpose)
        return Connection(connection.detach())


@contextlib.contextmanager
def torchrun(invitation: Invitation, node: int) -> Iterator["subprocess.Popen[bytes]"]:
    """One node's ranks."""
    shape = [f"--nnodes={invitation.nodes}", f"--node-rank={node}", f"--nproc-per-node={invitation.ranks}"]
    store = [f"--master-addr={invitation.host}", f"--master-port={invitation.store_port}"]
    rank = ["--no-python", sys.executable, "-P", "-m", "trainer_server.distributed.rank"]
    defaults = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // invitation.ranks))}
    defaults |= {"GLOO_SOCKET_IFNAME": "lo"} if invitation.nodes == 1 else {}
    env = defaults | dict(os.environ) | {INVITATION_VARIABLE: dumps(asdict(invitation)).decode()}
    command = [sys.executable, "-P", "-m", "torch.distributed.run", *shape, *store, *rank]
    with (
        invitation.connect(LIFELINE) as lifeline,
        subprocess.Popen(command, stdin=lifeline.fileno(), env=env, start_new_session=True) as process,
    ):
        kill_on_close(lifeline.fileno(), process.pid)
        try:
            yield process
        finally:
            kill_group(process.pid)


def _keep_alive(connection: socket.socket) -> None:
    """So that a machine that vanishes is noticed within a minute."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 20), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 4)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


class Ranks:
    """A rank's error fails the run. A rank's death ends this process too, which is restarted from its checkpoint."""

    def __init__(self, config: TrainerConfig) -> None:
        self._config, self._resources, self._closed = config, contextlib.ExitStack(), False
        self._lines: dict[bytes, list[Connection]] = {ORDERS: [], LIFELINE: []}
        # Set while ranks are being waited for.
        self.invitation: Invitation | None = None

    def load(self, config: TrainerConfig, policy: Json, checkpoint: Path | None) -> "Ranks":
        self._order("load", config, policy, checkpoint and checkpoint.resolve())
        threading.Thread(target=self._die_with_any_rank, daemon=True).start()
        return self

    def update(self, mini_batches: list[Any], learning_rate: float, version: int) -> Json:
        return self._order("update", mini_batches, learning_rate, version)  # type: ignore[no-any-return]

    def hardware(self) -> Json:
        return self._order("hardware")  # type: ignore[no-any-return]

    def write(self, folder: Path, form: Form) -> None:
        self._order("write", folder.resolve(), form)

    def share(self, form: Form, on_gpu: bool) -> None:
        self._order("share", form, on_gpu)

    def invitation_to_read(self) -> Json:
        return self._order("invitation_to_read")  # type: ignore[no-any-return]

    def save(self, folder: Path) -> None:
        self._order("save", folder.resolve())

    def finish(self, folder: Path) -> None:
        self._order("finish", folder.resolve())

    def offload(self, only_if_large: bool) -> None:
        self._order("offload", only_if_large)

    def close(self) -> None:
        self._closed = True
        self._resources.close()

    def gather(self) -> None:
        """Start this node's ranks, and wait until those of every node have connected."""
        config, keep = self._config, self._resources.enter_context
        # torchrun can't take a socket. One that is bound but not listening keeps others from being given its port.
        reservation = keep(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("", 0))
        count, deadline = config.ranks * config.nodes, time.monotonic() + _JOIN_SECONDS
        with socket.create_server((LOOPBACK if config.nodes == 1 else "", 0)) as door:
            ports, key = (door.getsockname()[1], reservation.getsockname()[1]), secrets.token_hex(16)
            private = f"file://{keep(tempfile.TemporaryDirectory())}/store" if config.nodes == 1 else None
            self.invitation = Invitation(LOOPBACK, *ports, key, config.ranks, config.nodes, private)
            process = keep(torchrun(self.invitation, node=0))
            logger.info("waiting for %d ranks", count)
            while (joined := len(self._lines[ORDERS])) < count or len(self._lines[LIFELINE]) < count + config.nodes:
                if process.poll() is not None:
                    raise RunError(f"torchrun exited with status {process.returncode}; its log is above")
                if time.monotonic() > deadline:
                    fix = "each further node must run `python -m trainer_server.node`"
                    raise RunError(f"only {joined} of {count} ranks joined in {_JOIN_SECONDS} s; {fix}")
                if wait([door], timeout=0.2):
                    self._admit(door.accept()[0], key.encode())
        self.invitation = None

    def _admit(self, caller: socket.socket, key: bytes) -> None:
        with caller, contextlib.suppress(OSError):
            caller.settimeout(10)
            said = caller.recv(len(key) + 1)
            if secrets.compare_digest(said[:-1], key) and said[-1:] in self._lines:
                caller.settimeout(None)
                caller.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", LAG_SECONDS // 2, 0))
                _keep_alive(caller)
                self._lines[said[-1:]].append(line := Connection(os.dup(caller.fileno())))
                self._resources.callback(_hang_up, line)

    def _order(self, *order: object) -> Any:
        """Every rank gives the same result."""
        if self._closed:
            raise RunError("the ranks have ended")
        waiting, reply, message = list(self._lines[ORDERS]), Json(), pickle.dumps(order)
        with contextlib.suppress(EOFError, OSError):
            for line in waiting:
                line.send_bytes(message)
            while "error" not in reply and (ready := wait(waiting, LAG_SECONDS if reply else None)):
                reply = loads(waiting.pop(waiting.index(ready[0])).recv_bytes())  # type: ignore[arg-type]
                if not waiting and "result" in reply:
                    return reply["result"]
        # When a rank dies, the others report a broken connection, which is not the cause.
        if wait(self._lines[LIFELINE], timeout=2) and order[0] != "load":
            self._die_with_any_rank()
        self.close()
        if reply.get("usage"):
            raise UsageError(reply["error"])
        raise RunError(reply.get("error", "a rank has died or frozen; it may lack memory"))

    def _die_with_any_rank(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            wait(self._lines[LIFELINE])
        if not self._closed:
            logger.error("a rank has died, so the trainer ends too")
            os._exit(1)


def _hang_up(line: Connection) -> None:
    """Closing alone would not end a connection that another thread is waiting on."""
    with line, socket.socket(fileno=os.dup(line.fileno())) as same, contextlib.suppress(OSError):
        same.shutdown(socket.SHUT_RDWR)
