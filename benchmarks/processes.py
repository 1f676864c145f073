"""Starts, times, weighs and ends the processes of a measurement."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil

from benchmarks.products import Product

START_SECONDS = 600
STOP_SECONDS = 30


def get(port: int, path: str) -> bytes | None:
    """The body of a 200 reply, else None."""
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.read() if reply.status == 200 else None
    return None


def descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def log_of(product: Product, command: list[str]) -> Path:
    return product.home / f"{command[0]}.log"


@contextmanager
def started(product: Product, command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a command of the product's, and on leaving ends it and whatever it started."""
    earlier = descendants()
    with log_of(product, command).open("wb") as output:
        process = subprocess.Popen(
            [product.bin / command[0], *command[1:]],
            cwd=product.home,
            env=product.environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        own = descendants() - earlier
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        own |= descendants() - earlier
        for straggler in own:
            with suppress(psutil.NoSuchProcess):
                straggler.kill()
        psutil.wait_procs(own, STOP_SECONDS)


def timed(product: Product, command: list[str]) -> float:
    """Seconds that the whole command takes."""
    log, began = log_of(product, command), time.perf_counter()
    with started(product, command) as process:
        if process.wait():
            sys.exit(f"{product.name}: {command[0]} failed; see {log}")
        return time.perf_counter() - began


@contextmanager
def serving(product: Product, command: list[str], port: int, path: str) -> Iterator[float]:
    """Keeps a server running, and yields the seconds that it took to answer `path`."""
    with socket.socket() as sock:
        if sock.connect_ex(("127.0.0.1", port)) == 0:
            sys.exit(f"Port {port} is in use.")
    log, began = log_of(product, command), time.perf_counter()
    with started(product, command) as process:
        while get(port, path) is None:
            if process.poll() is not None or time.perf_counter() - began > START_SECONDS:
                sys.exit(f"{product.name}: {command[0]} did not become ready; see {log}")
            # Probes cost the product CPU, so a slow start gets no more of them than 1% accuracy needs.
            time.sleep(max(0.02, (time.perf_counter() - began) / 100))
        yield time.perf_counter() - began


def cpu_seconds() -> float:
    """CPU used so far by our descendants. That of one which has ended is in its parent's count of children."""
    own = os.times()
    total = own.children_user + own.children_system
    for process in descendants():
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def pss_bytes(excluded: set[psutil.Process]) -> int:
    total = 0
    for process in descendants() - excluded:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def peak_bytes(pid: int) -> int:
    """The most resident memory that a process has had, or 0 once it has ended."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0
