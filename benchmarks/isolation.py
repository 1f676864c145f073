"""Namespaces for a measurement. Ray probes outside addresses, so it gets a network with only loopback."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

OUTER_NETWORK = "ROLLMESH_BENCH_OUTER_NETWORK"
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def unshare() -> list[str]:
    # In a PID namespace orphans stay our descendants, so they are counted, and the kernel ends them when we end.
    command = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if os.geteuid() != 0:
        command.append("--map-root-user")
    # unshare ignores SIGTERM, so it is told to die with its parent.
    return ["setpriv", "--pdeathsig", "KILL", *command]


def obstacle() -> str | None:
    """Why the namespaces can't be made here, if they can't."""
    if not (shutil.which("unshare") and shutil.which("setpriv")):
        return "util-linux's unshare and setpriv are not installed"
    trial = subprocess.run([*unshare(), "true"], capture_output=True, text=True)
    return (trial.stderr.strip() or "unshare failed") if trial.returncode else None


def rerun_inside() -> int:
    return subprocess.call(
        [*unshare(), sys.executable, *sys.orig_argv[1:]], env=os.environ | {OUTER_NETWORK: network()}
    )


def is_inside() -> bool:
    return OUTER_NETWORK in os.environ and os.getpid() == 1 and os.environ[OUTER_NETWORK] != network()


def network() -> str:
    return os.readlink("/proc/self/ns/net")


def bring_loopback_up() -> None:
    with socket.socket() as sock:
        fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
