"""Real sandboxes, and tasks of our own in both formats."""

import functools
import os
import shutil
import subprocess
from dataclasses import dataclass

import pytest
import yaml

from ng_core.protocol.errors import MeshError
from resources_servers.sandbox.compose.program import find_compose
from tests.support.project import request

BASE = "rollmesh-base"
PYTEST = "pytest /tests/test_outputs.py -rA"
HARBOR_PYTEST = f"{PYTEST}; echo $((! $?)) > /logs/verifier/reward.txt"
COMPOSE = {
    "build": {"dockerfile": "Dockerfile"},
    "image": "${T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME}",
    "container_name": "${T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME}",
    "command": ["sh", "-c", "sleep infinity"],
    "environment": ["TEST_DIR=${T_BENCH_TEST_DIR}"],
    "volumes": ["${T_BENCH_TASK_LOGS_PATH}:${T_BENCH_CONTAINER_LOGS_PATH}"],
}


@functools.cache
def _works(*argv):
    return bool(shutil.which(argv[0])) and subprocess.run(argv, capture_output=True).returncode == 0


def require(provider):
    probes = {
        "docker": (("docker", "image", "inspect", BASE), "Docker and `make base-image`"),
        "bubblewrap": (
            ("bwrap", "--unshare-user", "--disable-userns", "--ro-bind", "/", "/", "true"),
            "bubblewrap 0.8",
        ),
        "compose": (("docker-compose", "version"), "Docker Compose"),
        "another user": (("setpriv", "--reuid=1", "true"), "root and util-linux"),
        "namespaces": (("unshare", "--net", "ip", "link"), "root and iproute2"),
        "slurm": (("sh", "-c", "slurmctld -V && slurmd -V && munged -V"), "slurmctld, slurmd, slurm-client and munge"),
    }
    argv, needs = probes[provider]
    if not _works(*argv):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {needs}")


def require_compose_2():
    require("docker")
    try:
        find_compose()
    except MeshError:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Docker Compose 2 or newer")


def sandbox_block(**fields):
    return {"resources_servers": {"sandbox": {"images": {"*": BASE}, **fields}}}


def in_docker(pid):
    """The names of the containers, networks and volumes of the sandbox server with this process id."""
    found = []
    for listing, name in (("ps --all", "Names"), ("network ls", "Name"), ("volume ls", "Name")):
        form = f'{{{{.{name}}}}} {{{{.Label "rollmesh.owner"}}}}'
        lines = subprocess.check_output(["docker", *listing.split(), "--format", form], text=True).splitlines()
        found += [line.split()[0] for line in lines if f"/{pid}/" in line]
    return found


@dataclass
class Opened:
    url: str
    id: str

    @classmethod
    def create(cls, url, **spec):
        reply = request(f"{url}/create", spec, timeout=200)
        assert reply.status == 200, reply.text
        return cls(url, reply.json["id"])

    def ask(self, route, **fields):
        return request(f"{self.url}/{route}", {"id": self.id, **fields}, timeout=200).json

    def run(self, command, **fields):
        reply = self.ask("exec", command=command, **fields)
        assert "error" not in reply, reply
        return reply["output"], reply["exit_code"]


def terminal_bench_task(project, name, tests, solution="true", dockerfile="", run=PYTEST, compose=None, **task):
    files = {
        "task.yaml": {"instruction": f"Do {name}.", "difficulty": "easy", "max_test_timeout_sec": 120, **task},
        "Dockerfile": f"FROM example.invalid/python:3\nWORKDIR /app\n{dockerfile}\n",
        "docker-compose.yaml": yaml.safe_dump(compose or {"services": {"client": COMPOSE}}),
        "run-tests.sh": run,
        "solution.sh": solution,
        "tests/test_outputs.py": tests,
    }
    for file, content in files.items():
        project.write(f"tasks/{name}/{file}", content)


def harbor_task(project, name, tests, solution="true", dockerfile="", run=HARBOR_PYTEST, toml=""):
    files = {
        "task.toml": f'version = "1.0"\n[verifier]\ntimeout_sec = 120\n{toml}\n',
        "instruction.md": f"<!-- a canary -->\nDo {name}.",
        "environment/Dockerfile": f"FROM example.invalid/ubuntu:24.04\nWORKDIR /app\n{dockerfile}\n",
        "solution/solve.sh": solution,
        "tests/test.sh": run,
        "tests/test_outputs.py": tests,
    }
    for file, content in files.items():
        project.write(f"tasks/{name}/{file}", content)


def script(when, *commands):
    calls = [{"tool_calls": [{"name": "bash", "arguments": {"command": command}}]} for command in commands]
    return {"when": when, "replies": [*calls, "Done."]}


def collect_tasks(project, commands, *overrides):
    """Each task's row or failure, by its name, after an agent has run that task's commands."""
    model = {"mock_model": {"scripts": [script(f"Do {name}.", *own) for name, own in commands.items()]}}
    own = {"policy_model": {"responses_api_models": model}, "sandbox": {"images": {"*": BASE}, "max_containers": 3}}
    project.write("mesh.yaml", {"config_paths": ["configs/terminal.yaml"], **own})
    project.start_collector("+input_jsonl_fpath=tasks", *overrides).process.wait(timeout=600)
    return {sorted(commands)[row["_ng_task_index"]]: row for row in project.records() + project.failures()}
