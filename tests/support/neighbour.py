"""Another user of this machine, who calls our servers and holds ports of their own."""

import contextlib
import os
import socket
from urllib.parse import urlsplit

from tests.support.project import request
from tests.support.sandboxes import require

UID = 54321


def neighbours_socket(family=socket.AF_INET):
    """A socket belongs to whoever made it, so this needs no second process."""
    require("another user")
    os.seteuid(UID)
    try:
        return socket.socket(family)
    finally:
        os.seteuid(0)


def as_neighbour(url, body=None, headers=None, method=None):
    parts = urlsplit(url)
    sock = neighbours_socket(socket.AF_INET6 if ":" in parts.hostname else socket.AF_INET)
    sock.settimeout(60)
    sock.connect((parts.hostname, parts.port))
    return request(url, body, headers, method=method, sock=sock)


class Listener:
    """The neighbour's, which accepts nothing until it is asked what it was sent."""

    def __init__(self, host="127.0.0.1"):
        self.socket = neighbours_socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.socket.bind((host, 0))
        self.socket.listen()
        self.socket.setblocking(False)
        self.port = self.socket.getsockname()[1]

    def close(self):
        self.socket.close()

    def received(self):
        data = b""
        with contextlib.suppress(BlockingIOError):
            while True:
                with self.socket.accept()[0] as connection, contextlib.suppress(ConnectionError, TimeoutError):
                    connection.settimeout(1)
                    data += connection.recv(65536)
        return data
