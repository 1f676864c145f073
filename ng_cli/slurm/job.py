"""What the batch script runs: the command, on Ray if there are several nodes. A job that is warned saves and requeues.

Slurm sends SIGUSR1 before the time limit. A node's watcher sends it too, when the job is about to be pre-empted.
"""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from ng_cli.slurm.node import READY, address_towards
from ng_cli.slurm.script import LAUNCHING
from ng_core.protocol.errors import RunError, missing_extra

# A time limit that is too short for any work would otherwise requeue a job for ever.
MAX_RESTARTS = 100
_RESUMING = tuple(program for program in LAUNCHING if program != "ng_run")
_SECONDS_TO_STOP_NODES = 30


class _Command:
    """It is stopped by a signal, also by one that comes before its start."""

    def __init__(self) -> None:
        self.is_stopped = False
        self._process: subprocess.Popen[bytes] | None = None
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, self._stop)

    def run(self, program: str, arguments: list[str]) -> int:
        if self.is_stopped:
            return 1
        self._process = subprocess.Popen([Path(sysconfig.get_path("scripts"), program), *arguments])
        if self.is_stopped:
            self._process.terminate()
        return self._process.wait()

    def _stop(self, *_: object) -> None:
        self.is_stopped = True
        if self._process:
            self._process.terminate()


def arguments_in_job(program: str, arguments: list[str], *, nodes: int, restarts: int) -> list[str]:
    """The last of two values counts, so the user's own stand between those that may and may not be changed."""
    defaults = []
    if nodes > 1 and program in LAUNCHING:
        defaults = ["+launcher=ray", f"+cluster.n_nodes={nodes}"]
    if not (restarts and program in _RESUMING):
        return [*defaults, *arguments]
    # A requeued job must not discard what it has saved.
    kept = [word for word in arguments if word.lstrip("+").partition("=")[0].rpartition(".")[2] != "overwrite"]
    return [*defaults, *kept, "+overwrite=false"]


@contextlib.contextmanager
def _nodes_watched(count: int, *, with_ray: bool) -> Iterator[None]:
    """Run `node.py` on each node, until its standard input closes."""
    step = ["srun", "--overlap", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--cpu-bind=none"]
    step += ["--kill-on-bad-exit", "--export=ALL", sys.executable, "-P", "-m", "ng_cli.slurm.node"]
    if with_ray:
        os.environ |= _ray_variables()
        step.append(os.environ["SLURMD_NODENAME"])
    with subprocess.Popen(step, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as srun:
        assert srun.stdin and srun.stdout
        try:
            ready = (line for line in srun.stdout if line.strip() == READY)
            if not all(next(ready, None) for _ in range(count)):
                raise RunError("not every node has started; the cause is above")
            yield
        finally:
            srun.stdin.close()
            try:
                srun.wait(_SECONDS_TO_STOP_NODES)
            except subprocess.TimeoutExpired:
                srun.kill()


def _ray_variables() -> dict[str, str]:
    """Each start has a cluster, a token and a folder of its own."""
    if not find_spec("ray"):
        raise RunError(missing_extra("ray", "a job on several nodes"))
    names = _output_of("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    other = next(name for name in names if name != os.environ["SLURMD_NODENAME"])
    other_address = _output_of("sinfo", "--noheader", "--all", f"--nodes={other}", "--Format=NodeAddr:256").split()[0]
    with socket.create_server((address_towards(other_address), 0)) as sock:
        host, port = sock.getsockname()
    return {
        "RAY_ADDRESS": f"{host}:{port}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TMPDIR": os.path.join(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), f"ng{secrets.token_hex(4)}"),
    }


def _requeue(restarts: int) -> None:
    """Slurm would also requeue a job that has just been cancelled."""
    job = os.environ["SLURM_JOB_ID"]
    if _output_of("squeue", "--noheader", f"--jobs={job}", "--format=%T").strip() != "RUNNING":
        return
    if restarts >= MAX_RESTARTS:
        raise RunError(f"the job has been requeued {restarts} times; submit it again to go on")
    print(f"Requeueing job {job}", flush=True)
    _output_of("scontrol", "requeue", job)


def _output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RunError(f"{' '.join(command)}: {done.stderr.strip()}")
    return done.stdout


def main() -> int:
    program, *arguments = sys.argv[1:]
    command = _Command()
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    # One node needs no cluster, and must not join one that the user's shell had named.
    os.environ["RAY_ADDRESS"] = "local"
    try:
        with _nodes_watched(nodes, with_ray=nodes > 1 and program in LAUNCHING):
            status = command.run(program, arguments_in_job(program, arguments, nodes=nodes, restarts=restarts))
        # `ng_run` ends well whenever it is stopped.
        if command.is_stopped and (status != 0 or program == "ng_run"):
            _requeue(restarts)
    except (RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
