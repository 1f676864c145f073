"""Which user holds the other end of a TCP connection on this machine.

Linux tells through sock_diag (see `man 7 sock_diag`), by one hash lookup however many sockets there are.
"""

import contextlib
import ipaddress
import os
import socket
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A socket's address as Python gives it: the host and the port come first.
Address = tuple[Any, ...]
_Ip = ipaddress.IPv4Address | ipaddress.IPv6Address

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_LISTEN = 10
_ALL_STATES = 0xFFFFFFFF
_NO_COOKIE = b"\xff" * 8
_ROOT = 0
# struct nlmsghdr: length, type, flags, sequence number and sender.
_HEADER = struct.Struct("=IHHII")
# struct inet_diag_req_v2: family, protocol, states, and the socket's id.
_REQUEST = struct.Struct("=BBxxI48s")
# struct inet_diag_sockid: both ports, both addresses, any interface, and a cookie.
_SOCKET_ID = struct.Struct("!HH16s16s4x8s")
# Of struct inet_diag_msg: state, uid and inode.
_REPLY = struct.Struct("=xB62xII")


@dataclass(frozen=True)
class _Socket:
    listens: bool
    # None while no process holds it: before it is accepted, and once it is closed. The kernel may then name root.
    uid: int | None


class SocketOwners:
    """It keeps one file open, so that it still answers in a process that has none to spare."""

    def __init__(self) -> None:
        self._kernel: socket.socket | None = None
        self._unnamed_uid = _unnamed_uid()
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has it.
            self._kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
            self._kernel.setblocking(False)

    def close(self) -> None:
        if self._kernel:
            self._kernel.close()

    def is_own_caller(self, here: Address, caller: Address) -> bool:
        """Whether a process of this user made a connection that we accepted. False if that can't be told."""
        found = self._find(caller, here)
        return bool(found and not found.listens and found.uid == os.geteuid())

    def distrust(self, here: Address, server: Address) -> str | None:
        """Why nothing may be sent on a connection that we made, if so. A server on another machine is not judged."""
        found = self._find(server, here)
        is_connection = found and not found.listens
        if not (is_connection or _ip(server).is_loopback or _ip(server) == _ip(here)):
            return None
        if found and found.uid is None:
            # It waits to be accepted. If its listener has gone meanwhile, it may have been accepted first.
            nobody = ("0.0.0.0" if _ip(server).version == 4 else "::", 0)
            found = self._find(server, nobody) or self._find(server, here)
        if found is None or found.uid is None:
            return "it can't be told which user listens there"
        # Root can read our files anyway, and holds the ports that Docker publishes.
        return None if found.uid in (os.geteuid(), _ROOT) else f"another user (uid {found.uid}) listens there"

    def _find(self, local: Address, remote: Address) -> _Socket | None:
        """The socket with these two ends, else the one that listens at `local`."""
        if self._kernel is None:
            return None
        family = socket.AF_INET if _ip(local).version == 4 else socket.AF_INET6
        socket_id = _SOCKET_ID.pack(local[1], remote[1], _ip(local).packed, _ip(remote).packed, _NO_COOKIE)
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ALL_STATES, socket_id)
        header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
        try:
            # The kernel has answered by the time that `send` returns.
            self._kernel.send(header + request)
            reply, (sender, _) = self._kernel.recvfrom(4096)
        except OSError:
            return None
        if sender != 0 or _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
            return None
        state, uid, inode = _REPLY.unpack_from(reply, _HEADER.size)
        return _Socket(state == _TCP_LISTEN, uid if inode and uid != self._unnamed_uid else None)


def owners_are_known() -> bool:
    """Whether this system says who holds a socket. macOS does not, nor do sandboxes such as gVisor."""
    with contextlib.suppress(OSError), contextlib.closing(SocketOwners()) as owners, socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        with socket.create_connection(listener.getsockname()) as caller:
            return owners.is_own_caller(listener.getsockname(), caller.getsockname())
    return False


def _ip(address: Address) -> _Ip:
    ip = ipaddress.ip_address(address[0])
    return (ip.ipv4_mapped or ip) if isinstance(ip, ipaddress.IPv6Address) else ip


def _unnamed_uid() -> int | None:
    """In a user namespace, the one uid under which all users from outside it appear."""
    with contextlib.suppress(OSError):
        if Path("/proc/self/uid_map").read_text().split() != ["0", "0", str(2**32 - 1)]:
            return int(Path("/proc/sys/kernel/overflowuid").read_text())
    return None
