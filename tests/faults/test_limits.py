"""Input far past a limit is refused without being held. Input just past one is tested beside the code."""

import contextlib
import gzip
import re
import socket
import threading
import tracemalloc
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from ng_core.config.load import load_config
from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.reader import read_rows
from tests.support.project import mesh, request

pytestmark = pytest.mark.faults
MIB = 2**20
CHUNK = b"100000\r\n" + b" " * MIB + b"\r\n"
CHUNKED = b"POST /run HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


def peak_of(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def flood(url, start, piece):
    """The reply to a request that goes on for 256 MiB, or until it is answered."""
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60) as sock:

        def send():
            with contextlib.suppress(OSError):
                for data in (start, *[piece] * 256):
                    sock.sendall(data)

        (sender := threading.Thread(target=send)).start()
        reply = sock.recv(4096)
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        sender.join()
        return reply


def test_requests_at_the_default_limits(project):
    running = project.start_mesh(mesh())
    url, pid = running.url("agent"), running.instance("agent")["pid"]
    idle = peak_of(pid)
    # It is refused by its length alone, before any of it is sent.
    assert b" 413 " in flood(url, b"POST /run HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (64 * MIB + 1), b"")
    for start in (b"GET /", b"GET /health HTTP/1.1\r\nName: ", CHUNKED + b"0\r\nTrailer: "):
        assert b" 400 " in flood(url, start, b"x" * MIB)
    assert peak_of(pid) < idle + 16 * MIB
    assert b" 413 " in flood(url, CHUNKED, CHUNK)
    assert peak_of(pid) < idle + 96 * MIB
    assert "nested" in request(f"{url}/run", b"[" * (16 * MIB)).json["error"]["message"]
    assert request(f"{url}/health").status == 200
    assert "Traceback" not in running.output


def test_an_upstreams_reply(project, upstream):
    upstream.behave = lambda seen: (200, b" " * (64 * MIB), {})
    running = project.start_mesh(mesh(upstream.model(max_retries=0)), f"+max_body_bytes={MIB}")
    idle = peak_of(pid := running.instance("model")["pid"])
    assert "max_body_bytes" in request(f"{running.url('model')}/v1/responses", {"input": "a"}).json["error"]["message"]
    assert peak_of(pid) < idle + 16 * MIB


@contextlib.contextmanager
def within(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def test_a_config_file(project):
    with (project.folder / "mesh.yaml").open("wb") as file:
        file.truncate(1024 * MIB)
    with within(16 * MIB):
        [error] = load_config(["+config_paths=[mesh.yaml]"]).errors
    assert "over 4194304 bytes (max_config_bytes)" in str(error)


def test_a_compressed_row(project):
    pieces = [b'{"question": "', b"x" * MIB, b'"}\n{"question": "q"}']
    start, middle, end = map(gzip.compress, pieces)
    (project.folder / "a.jsonl.gz").write_bytes(start + middle * 128 + end)
    with within(16 * MIB):
        first, second = read_rows("a.jsonl.gz", DatasetOptions(), max_row_bytes=MIB)
    assert ("max_body_bytes" in first.error, second.data["question"]) == (True, "q")
