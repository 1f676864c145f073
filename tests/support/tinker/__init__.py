"""Services with Tinker's API, in a network that has no route to the real one."""

import contextlib
import ctypes
import functools
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.network import CLONE_NEWNET, only_loopback
from tests.support.training import write_task

KEY = "tml-key-of-the-tests"
# The first test on SkyRL installs it, and each kind of call is compiled at its first use.
ON_SKYRL = [pytest.mark.slow, pytest.mark.timeout(1800)]
SERVICES = ["fake_tinker", pytest.param("skyrl", marks=ON_SKYRL)]
_OWN_NETWORK = "/proc/thread-self/ns/net"


@functools.cache
def _network():
    with only_loopback():
        return os.open(_OWN_NETWORK, os.O_RDONLY)


@contextlib.contextmanager
def offline():
    """Always the same network, because the SDK's one thread stays in that in which it began."""
    setns = ctypes.CDLL(None).setns
    with open(_OWN_NETWORK) as home:
        assert setns(_network(), CLONE_NEWNET) == 0
        try:
            yield
        finally:
            assert setns(home.fileno(), CLONE_NEWNET) == 0


def write_tinker_task(project, service, url=None, **trainer):
    """Only the policy's block names the service and its key."""
    engine = ("tinker_model", {"base_url": url or service.url, "api_key": KEY})
    fields = {"backend": "tinker", "lora": {"rank": 8}, "tinker": {"dialect": service.dialect}} | trainer
    return write_task(project, service.model, engine=engine, **fields)


class Loopback(ThreadingHTTPServer):
    """`answer` returns a status, headers and a body, or None to hang up."""

    request_queue_size = 1024
    block_on_close = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        if reply := self.server.answer(self.command, self.path, self.headers, data):
            status, headers, body = reply
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in (headers | {"content-length": len(body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

    do_GET = do_DELETE = do_POST

    def log_message(self, *_):
        pass
