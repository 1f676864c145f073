"""Ray clusters on machines of our own making. Each machine has its own network and processes, and no route out."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from benchmarks.isolation import unshare
from tests.support.project import Command, Project, wait_for
from tests.support.sandboxes import require

HEAD, WORKER = "10.215.0.1", "10.215.0.2"
ADDRESS = f"{HEAD}:6379"
RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": "0123456789abcdef" * 4,
    # It would kill workers when something else fills the memory.
    "RAY_memory_monitor_refresh_ms": "0",
    # A node that refuses connections is given up sooner, and a busy one later.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "60000",
    "RAY_raylet_start_wait_time_s": "200",
    "RAY_agent_register_timeout_ms": "200000",
    "RAY_worker_register_timeout_seconds": "200",
    "RAY_worker_niceness": "0",
    "OMP_NUM_THREADS": "1",
}


class Machine:
    def __init__(self):
        require("namespaces")
        if not find_spec("ray"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the 'ray' extra")
        # Short, because Ray keeps sockets in it.
        self.folder = Path(tempfile.mkdtemp(prefix="ray"))
        self.env = RAY_SETTINGS | {"RAY_TMPDIR": str(self.folder)}
        # The shell reaps orphans, as init does.
        init = ["sh", "-c", "echo; sleep infinity & wait"]
        self._unshare = subprocess.Popen([*unshare(), *init], stdout=subprocess.PIPE)
        self._unshare.stdout.readline()
        [self.first] = psutil.Process(self._unshare.pid).children()
        self._namespace, self._nodes = os.readlink(f"/proc/{self.first.pid}/ns/net"), []
        # Or the cable would go with the last process, and take the other machine's address with it.
        self._network = os.open(f"/proc/{self.first.pid}/ns/net", os.O_RDONLY)
        self.ip("link set lo up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        os.close(self._network)
        shutil.rmtree(self.folder)

    def inside(self, folder):
        return ["nsenter", f"--target={self.first.pid}", "--net", "--pid", "--mount", f"--wd={folder}"]

    def ip(self, words):
        subprocess.run(["nsenter", f"--target={self.first.pid}", "--net", "ip", *words.split()], check=True)

    def kill(self):
        """The kernel ends all of a namespace's processes with its first."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self.first.kill()
        for process in (*self._nodes, self._unshare):
            process.wait()
        self._unshare.stdout.close()

    def processes(self, having=""):
        """Each with its last argument."""
        found = {}
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                here = os.readlink(f"/proc/{process.pid}/ns/net") == self._namespace
                if here and (words := process.cmdline()) and having in " ".join(words):
                    found[process] = words[-1]
        return found

    def listening_on(self):
        table = subprocess.check_output([*self.inside("/"), "ss", "-Hltn"], text=True)
        return {line.split()[3].rpartition(":")[0] for line in table.splitlines()}

    def servers(self):
        return {name: process for process, name in self.processes("rollmesh.launch.child").items()}

    def start_ray(self, address, number, gpus, *options):
        argv = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", *options]
        argv += [f"--node-ip-address={address}", "--num-cpus=1", "--num-gpus=2", "--object-store-memory=80000000"]
        env = os.environ | self.env | {"CUDA_VISIBLE_DEVICES": gpus, "PYTHONUNBUFFERED": "1"}
        env["RLINF_NODE_RANK"] = str(number)
        node = Command([*self.inside(self.folder), *argv], self.folder, env, self.folder / "node")
        self._nodes.append(node.process)
        wait_for(lambda: "Ray runtime started" in node.output or node.process.poll() is not None, 200)
        assert node.process.poll() is None, node.output

    def logs(self):
        return b"".join(file.read_bytes() for file in self.folder.glob("ray/session_2*/logs/**/*.*") if file.is_file())


@contextlib.contextmanager
def two_machines():
    """They are joined by one cable."""
    with Machine() as head, Machine() as worker:
        head.ip(f"link add eth0 type veth peer name eth0 netns {worker.first.pid}")
        for machine, address in ((head, HEAD), (worker, WORKER)):
            machine.ip(f"addr add {address}/29 dev eth0")
            machine.ip("link set eth0 up")
        yield head, worker


@contextlib.contextmanager
def two_nodes():
    """A head and a worker. Their GPUs are only names. For node groups, the worker is node 0."""
    with two_machines() as (head, worker):
        head.start_ray(HEAD, 1, "4,5", "--head", "--include-dashboard=false")
        worker.start_ray(WORKER, 0, "6,7", f"--address={ADDRESS}")
        yield head, worker


class ProjectOn(Project):
    """Its commands run on that machine, with the Ray launcher."""

    def __init__(self, machine, folder, address=ADDRESS):
        super().__init__(folder)
        self.machine = machine
        self.env = {name: value for name, value in self.env.items() if not name.startswith("RAY_")} | machine.env
        self._arguments = ["+launcher=ray", *([f"+cluster.ray_address={address}"] if address else [])]

    def __exit__(self, *_):
        for command in self._commands:
            with contextlib.suppress(psutil.NoSuchProcess, ValueError):
                launcher_of(command).kill()
            command.process.wait()

    def start(self, program, *arguments):
        argv = [*self.machine.inside(self.folder), self.bin / program, *self._arguments, *arguments]
        self._commands.append(Command(argv, self.folder, self.env, self.folder / f"command_{len(self._commands)}"))
        return self._commands[-1]

    def urls(self, running):
        table = self.start("ng_status", f"+head_server.url={running.head}").ends_with(0).stdout
        return dict(re.findall(r"^(\S+) .* (http\S+)", table, re.MULTILINE))


def launcher_of(command):
    """nsenter passes no signal on."""
    [launcher] = psutil.Process(command.process.pid).children()
    return launcher
