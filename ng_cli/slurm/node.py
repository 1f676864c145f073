"""What runs on each node of a job: its share of Ray, and a watch for pre-emption.

Slurm announces a pre-emption's grace time with SIGTERM to all that the job's steps run, but not to the batch script.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ng_core.config.cluster_settings import NODE_RANK_VARIABLE
from ng_core.lifeline import kill_group
from ng_core.protocol.errors import RunError

READY = "the node is ready"
_RAY_HAS_STARTED = "Ray runtime started"
_SECONDS_TO_START = 600


def address_towards(host: str) -> str:
    """Return this node's address on the route to another. Its own name may stand for loopback."""
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.connect((host, 9))
        return str(sock.getsockname()[0])


@contextlib.contextmanager
def _ray_node(*, is_head: bool) -> Iterator[None]:
    head = os.environ["RAY_ADDRESS"]
    host, _, port = head.rpartition(":")
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    command += [f"--node-ip-address={address_towards(host)}", f"--num-cpus={os.environ['SLURM_CPUS_ON_NODE']}"]
    # Other jobs share the node's ports and memory, and rollouts don't go through Ray's store.
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    command += ["--object-store-memory=100000000"]
    command += ["--head", f"--port={port}", "--include-dashboard=false"] if is_head else [f"--address={head}"]
    folder = Path(os.environ["RAY_TMPDIR"])
    # Nodes may share their temporary folder.
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise RunError(f"{folder}, where Ray would keep its sockets, belongs to another user")
    log = folder / f"start_{os.environ['SLURMD_NODENAME']}.log"
    with contextlib.ExitStack() as held:
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        # Ray would end at a pre-emption's SIGTERM, and with it the servers that have yet to save.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        ray = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=held.enter_context(log.open("wb")),
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1", NODE_RANK_VARIABLE: os.environ["SLURM_NODEID"]},
            process_group=0,
        )
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        held.callback(ray.wait)
        held.callback(kill_group, ray.pid)
        _wait_until_started(ray, log)
        yield


def _wait_until_started(ray: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    while _RAY_HAS_STARTED not in (text := log.read_text(errors="replace")):
        if ray.poll() is not None or time.monotonic() > deadline:
            raise RunError(f"Ray has not started:\n{text[-2000:]}")
        time.sleep(0.2)


def _warn_the_job(*_: object) -> None:
    subprocess.run(["scancel", "--quiet", "--batch", "--signal=USR1", os.environ["SLURM_JOB_ID"]], capture_output=True)


def main() -> int:
    """Its argument, if the job needs Ray, is the name of the head's node."""
    signal.signal(signal.SIGTERM, _warn_the_job)
    name = os.environ["SLURMD_NODENAME"]
    try:
        with _ray_node(is_head=name == sys.argv[1]) if sys.argv[1:] else contextlib.nullcontext():
            print(READY, flush=True)
            sys.stdin.read()
    except (RunError, OSError) as error:
        print(f"error: {name}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
