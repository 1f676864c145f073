"""Compose stacks on the real engine."""

import contextlib
import json
import os
import random
import re
import secrets
import shutil
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import yaml

from tests.support.project import REPOSITORY, request, wait_for
from tests.support.sandboxes import BASE, require


def run(*argv, **options):
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{argv}\n{done.stdout[-5000:]}\n{done.stderr[-5000:]}"
    return done.stdout


def eventually(condition):
    """Asking Docker takes CPU time from what is waited for, so it is not done often."""
    return wait_for(lambda: condition() or time.sleep(0.5), 600)


def compose_program():
    if subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0:
        return ["docker", "compose"]
    require("compose")
    return ["docker-compose"]


@contextlib.contextmanager
def slim_image(folder):
    """Its base has this machine's certificates, uv and Docker client, which saves installing the last two."""
    require("docker")
    shutil.copy(ssl.get_default_verify_paths().cafile, folder / "trusted.pem")
    for program in (shutil.which("docker"), Path(sys.executable).with_name("uv")):
        shutil.copy(program, folder)
    (folder / "Dockerfile").write_text(f"FROM {BASE}\nENV SSL_CERT_FILE=/usr/bin/trusted.pem\nCOPY . /usr/bin/\n")
    name = f"rollmesh-test-{secrets.token_hex(4)}"
    try:
        run("docker", "build", "--force-rm", f"--tag={name}:base", folder)
        arguments = (f"--build-arg=BASE_IMAGE={name}:base", "--build-arg=EXTRAS=docker", "--target=slim")
        run("docker", "build", "--force-rm", f"--tag={name}:slim", *arguments, REPOSITORY)
        yield f"{name}:slim"
    finally:
        subprocess.run(["docker", "rmi", f"{name}:slim", f"{name}:base"], capture_output=True)


@contextlib.contextmanager
def trusting_base(folder):
    """The base image with this machine's certificates, and nothing of its Python. Images named after it go with it."""
    require("docker")
    shutil.copy(ssl.get_default_verify_paths().cafile, folder / "trusted.pem")
    variables = "SSL_CERT_FILE=/usr/bin/trusted.pem PIP_CERT=/usr/bin/trusted.pem"
    (folder / "Dockerfile").write_text(f"FROM {BASE}\nENV {variables}\nCOPY trusted.pem /usr/bin/\n")
    name = f"rollmeshtest{secrets.token_hex(4)}"
    try:
        run("docker", "build", "--force-rm", f"--tag={name}", folder)
        yield name
    finally:
        listed = run("docker", "images", "--format={{.Repository}}", f"{name}*").split()
        subprocess.run(["docker", "rmi", *listed], capture_output=True)


def ports_to_publish(count):
    """Below the range that the system hands out, so that nothing takes one while its container restarts."""
    while True:
        first = random.SystemRandom().randrange(20000, 30000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


class Stack:
    """What ng_compose writes for the project's mesh.yaml. Leaving removes all that Docker has made for it."""

    def __init__(self, project, image):
        self.project, self.name = project, f"rollmeshtest{secrets.token_hex(4)}"
        self._program, port = compose_program(), ports_to_publish(16)
        self.head = f"http://127.0.0.1:{port}"
        project.folder.chmod(0o755)
        # A busy machine is slow to restart a container.
        patience = ("+unreachable_timeout=300", "+unresponsive_timeout=300")
        project.run("ng_compose", "+config_paths=[mesh.yaml]", f"+head_server.port={port}", *patience)
        self.file = yaml.safe_load((project.folder / "compose.yaml").read_text())
        self.servers = [name for name in self.file["services"] if name != "mesh_config"]
        self.env = project.env | {"COMPOSE_HTTP_TIMEOUT": "300"}
        # One image serves all. Without `dns`, the name of a container that is down would be asked outside.
        self.changes = {name: {"image": image, "dns": ["127.0.0.1"]} for name in self.file["services"]}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            print(self.compose("logs", "--no-color", "--tail=60"))
        finally:
            self.compose("down", "--volumes", "--timeout=1")

    def compose(self, *arguments):
        self.project.write("changes.yaml", {"services": self.changes})
        files = ["-p", self.name, "-f", "compose.yaml", "-f", "changes.yaml", "--profile", "train"]
        return run(*self._program, *files, *arguments, cwd=self.project.folder, env=self.env)

    def inspect(self, service):
        labels = {"project": self.name, "service": service, "oneoff": "False"}
        filters = [f"--filter=label=com.docker.compose.{name}={value}" for name, value in labels.items()]
        return json.loads(run("docker", "inspect", run("docker", "ps", "--all", "--quiet", *filters).strip()))[0]

    def inner_url(self, service):
        container = self.inspect(service)
        [network] = container["NetworkSettings"]["Networks"].values()
        arguments = " ".join(self.file["services"]["mesh_config"]["entrypoint"])
        port = re.search(rf"\+{service}={{host:0.0.0.0,port:(\d+)", arguments)[1]
        return f"http://{network['IPAddress']}:{port}"

    def log(self, service):
        argv = ["docker", "logs", self.inspect(service)["Id"]]
        return subprocess.check_output(argv, stderr=subprocess.STDOUT, text=True)

    def until_ready(self):
        def ready():
            with contextlib.suppress(OSError):
                return request(f"{self.head}/health").status == 200

        eventually(ready)
        token = run("docker", "exec", self.inspect("head_server")["Id"], "cat", "/token/rollmesh/mesh_token").strip()
        self.project.env["NG_MESH_TOKEN"], self.bearer = token, {"Authorization": f"Bearer {token}"}

    def crash(self, service):
        """Docker takes `docker kill` for an order to stay down."""
        before = self.inspect(service)
        os.kill(before["State"]["Pid"], 9)
        eventually(lambda: self.inspect(service)["RestartCount"] > before["RestartCount"])
