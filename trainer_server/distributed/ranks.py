"""The learner as several processes. Each gets every order, and they carry it out together."""

import contextlib
import itertools
import logging
import os
import secrets
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ng_core.config.settings import LOOPBACK
from ng_core.jsontext import Json, loads
from ng_core.protocol.errors import RunError, UsageError
from ng_core.protocol.weights import WeightsReport
from trainer_server.backends.base import Form
from trainer_server.config import TrainerConfig
from trainer_server.data.table import MiniBatch
from trainer_server.distributed import orders
from trainer_server.distributed.config import RanksConfig
from trainer_server.distributed.invitation import (
    LAG_SECONDS,
    LIFELINE,
    ORDERS,
    PULSE,
    Invitation,
    keep_alive,
    running_ranks,
)
from trainer_server.distributed.pulse import SILENT_SECONDS, wait_for_silence

logger = logging.getLogger(__name__)
_JOIN_SECONDS = 900


class Ranks:
    """A rank's error fails the run. If one dies or freezes, this process ends too, and resumes from its checkpoint."""

    def __init__(self, config: RanksConfig) -> None:
        self._config = config
        self._resources = contextlib.ExitStack()
        self._closed = False
        self._lines: dict[bytes, list[Connection]] = {ORDERS: [], PULSE: [], LIFELINE: []}
        # Set while ranks are being waited for.
        self.invitation: Invitation | None = None

    def load(self, config: TrainerConfig, policy: WeightsReport, checkpoint: Path | None) -> "Ranks":
        self._order("load", config, policy, checkpoint and checkpoint.resolve())
        threading.Thread(target=self._die_with_any_rank, daemon=True).start()
        return self

    def update(self, mini_batches: list[Any], learning_rate: float, version: int) -> Json:
        if isinstance(mini_batches[0] if mini_batches else None, MiniBatch):
            shares = orders.shares_of_transitions(mini_batches, learning_rate, version, len(self._lines[ORDERS]))
            return self._carry_out("update", shares)  # type: ignore[no-any-return]
        return self._order("update", mini_batches, learning_rate, version)  # type: ignore[no-any-return]

    def evaluate(self, samples: list[Any]) -> Json:
        return self._order("evaluate", samples)  # type: ignore[no-any-return]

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
        config = self._config
        keep = self._resources.enter_context
        count = config.ranks * config.nodes
        deadline = time.monotonic() + _JOIN_SECONDS
        key = secrets.token_hex(16)
        store: str | int
        if config.nodes == 1:
            store_socket = None
            store = f"{keep(tempfile.TemporaryDirectory())}/store"
        else:
            store_socket = keep(socket.create_server(("", 0), backlog=socket.SOMAXCONN))
            store = store_socket.getsockname()[1]
        with socket.create_server((LOOPBACK if config.nodes == 1 else "", 0)) as door:
            self.invitation = Invitation(LOOPBACK, door.getsockname()[1], key, config.ranks, config.nodes, store)
            processes = keep(running_ranks(self.invitation, 0, store_socket))
            logger.info("waiting for %d ranks", count)
            while (joined := min(map(len, self._lines.values()))) < count:
                for process in processes:
                    if process.poll() is not None:
                        raise RunError(f"a rank exited with status {process.returncode}; its log is above")
                if time.monotonic() > deadline:
                    fix = "each further node must run `python -m trainer_server.node`"
                    raise RunError(f"only {joined} of {count} ranks joined in {_JOIN_SECONDS} s; {fix}")
                if wait([door], timeout=0.2):
                    self._admit(door.accept()[0], key.encode())
        self.invitation = None
        threading.Thread(target=self._die_if_a_rank_freezes, daemon=True).start()

    def _admit(self, caller: socket.socket, key: bytes) -> None:
        with caller, contextlib.suppress(OSError):
            caller.settimeout(10)
            greeting = caller.recv(len(key) + 1)
            purpose = greeting[-1:]
            if secrets.compare_digest(greeting[:-1], key) and purpose in self._lines:
                caller.settimeout(None)
                caller.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", LAG_SECONDS // 2, 0))
                keep_alive(caller)
                line = Connection(os.dup(caller.fileno()))
                self._lines[purpose].append(line)
                self._resources.callback(_hang_up, line)

    def _order(self, method: str, *arguments: object) -> Any:
        return self._carry_out(method, itertools.repeat(orders.encode(method, arguments)))

    def _carry_out(self, method: str, messages: Iterator[bytes]) -> Any:
        """Each rank gets the next message, and all give the same result."""
        if self._closed:
            raise RunError("the ranks have ended")
        waiting = list(self._lines[ORDERS])
        reply: Json = {}
        with contextlib.suppress(EOFError, OSError):
            for line in waiting:
                line.send_bytes(next(messages))
            while "error" not in reply and (ready := wait(waiting, LAG_SECONDS if reply else None)):
                line = next(line for line in waiting if line is ready[0])
                waiting.remove(line)
                reply = loads(line.recv_bytes())
                if not waiting and "result" in reply:
                    return reply["result"]
        # When a rank dies, the others report a broken connection, which is not the cause.
        if wait(self._lines[LIFELINE], timeout=2) and method != "load":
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

    def _die_if_a_rank_freezes(self) -> None:
        if wait_for_silence(self._lines[PULSE]) and not self._closed:
            logger.error("a rank has given no sign of life for %d s, so the trainer ends", SILENT_SECONDS)
            os._exit(1)


def _hang_up(line: Connection) -> None:
    """Closing alone would not end a connection that another thread is waiting on."""
    with line, socket.socket(fileno=os.dup(line.fileno())) as same, contextlib.suppress(OSError):
        same.shutdown(socket.SHUT_RDWR)
