"""How one node's ranks are started, and how they reach the trainer."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection

from ng_core.jsontext import dumps
from ng_core.lifeline import kill_group

INVITATION_VARIABLE = "NG_RANKS"
# For the first rank of several nodes: the descriptor of the socket on which it keeps their store.
STORE_VARIABLE = "NG_RANKS_STORE"
# How long a rank may lag behind the others, as when it loads or writes a large model.
LAG_SECONDS = 1800
# Each rank has a line for orders, one for its pulse, and one on which nothing is said, whose closing kills it.
ORDERS = b"o"
PULSE = b"p"
LIFELINE = b"l"
# Left to themselves, gloo and NCCL listen on the address of the machine's name, and ask no caller who it is.
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_RANK = (sys.executable, "-P", "-m", "trainer_server.distributed.rank")


@dataclass(frozen=True)
class Invitation:
    """It is good for one start."""

    host: str
    port: int
    key: str
    ranks: int
    nodes: int
    # Where the ranks find each other: a private file on one node, and a port of `host` on several.
    store: str | int

    def connect(self, purpose: bytes) -> Connection:
        connection = socket.create_connection((self.host, self.port))
        keep_alive(connection)
        connection.sendall(self.key.encode() + purpose)
        return Connection(connection.detach())


@contextlib.contextmanager
def running_ranks(
    invitation: Invitation, node: int, store_socket: socket.socket | None = None
) -> Iterator[list["subprocess.Popen[bytes]"]]:
    """Start one node's ranks. torchrun is not used, because its own store always listens on every address."""
    with contextlib.ExitStack() as running:
        processes = []
        for local_rank in range(invitation.ranks):
            environment = _environment(invitation, node, local_rank)
            descriptors = []
            if store_socket and local_rank == 0:
                descriptors.append(store_socket.fileno())
                environment[STORE_VARIABLE] = str(store_socket.fileno())
            process = subprocess.Popen(
                _RANK, stdin=subprocess.DEVNULL, env=environment, pass_fds=descriptors, start_new_session=True
            )
            processes.append(running.enter_context(process))
            running.callback(kill_group, process.pid)
        yield processes


def keep_alive(connection: socket.socket) -> None:
    """Have a machine that vanishes noticed within a minute."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 20), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 4)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _environment(invitation: Invitation, node: int, local_rank: int) -> dict[str, str]:
    threads = max(1, (os.cpu_count() or 1) // invitation.ranks)
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
    if invitation.nodes == 1:
        environment |= ON_LOOPBACK
    return environment | {
        INVITATION_VARIABLE: dumps(asdict(invitation)).decode(),
        "RANK": str(node * invitation.ranks + local_rank),
        "LOCAL_RANK": str(local_rank),
        "WORLD_SIZE": str(invitation.nodes * invitation.ranks),
        "LOCAL_WORLD_SIZE": str(invitation.ranks),
    }
