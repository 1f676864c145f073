"""Sandboxes in Docker: one container through the SDK, or several through Compose."""

import asyncio
import contextlib
import ipaddress
import os
import random
import secrets
import shlex
import shutil
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import docker

from ng_core.jsontext import Json, dumps
from ng_core.protocol.errors import MeshError, state_lost
from resources_servers.hosting.sandbox_wire import Spec, broken
from resources_servers.sandbox import leftovers
from resources_servers.sandbox.box import Pipes
from resources_servers.sandbox.compose import PLAIN_KEYS, cleaned, compose_file, memory_of
from resources_servers.sandbox.config import SandboxConfig
from resources_servers.sandbox.images import Images, docker_name, failure_of, invalid

# The image's own command runs beside a first process that ignores signals, so the container stays up.
STAY_UP = ["bash", "-c", '"$@" & trap "" INT TERM HUP QUIT; while read -r _; do :; done', "sandbox"]
_OPEN, _THREADS, _MB, _SUBNET_BITS = "rollmesh_open", 16, 2**20, 27


class Docker:
    """The connection to the engine. Making one blocks."""

    def __init__(self, config: SandboxConfig, state_dir: Path) -> None:
        self.config, self.state_dir, self.images = config, state_dir, Images(config)
        if not os.environ.get("DOCKER_HOST", "unix:").startswith("unix:"):
            raise ValueError("DOCKER_HOST is no local socket; start a dev node on that machine")
        self.api = docker.from_env(timeout=300, max_pool_size=_THREADS).api
        self.info, self.owner = self.api.info(), leftovers.owner(os.getpid())
        leftovers.remove_orphans(self.api)
        self._reaper, self._threads = leftovers.start_reaper(self.owner), ThreadPoolExecutor(_THREADS)
        self.boxes: dict[str, DockerBox] = {}
        threading.Thread(target=self._watch_for_kills, daemon=True).start()

    async def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            work = partial(function, *arguments, **options)
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except (docker.errors.DockerException, OSError) as error:
            message = f"Docker failed: {getattr(error, 'explanation', None) or error}"
            status = getattr(error, "status_code", None)
            raise MeshError("sandbox_failed", message, status=400 if status == 400 else 502, retryable=True) from None

    def image_ids(self, names: set[str]) -> dict[str, str]:
        """Of those that are on this machine. It blocks."""
        ids = {}
        for name in names:
            # A Dockerfile's base may be a variable, which is no name at all.
            with contextlib.suppress(docker.errors.APIError):
                ids[name] = self.api.inspect_image(name)["Id"].removeprefix("sha256:")[:12]
        return ids

    async def prepare(self, spec: Spec, context: Path | None) -> "DockerBox":
        """Get its images, which takes no slot."""
        default = {"image": spec.image or self.config.default_image, "command": ["true"]}
        given = spec.compose["services"] if spec.compose else {spec.main: default}
        if spec.main not in given:
            raise invalid(f"its Compose file has no service '{spec.main}'")
        services = {name: cleaned(service, self.config.allow_privileged) for name, service in given.items()}
        for name, service in services.items():
            service["image"] = await self.images.of(given[name], spec, context)
        main = services[spec.main]
        image = (await self.call(self.api.inspect_image, main["image"]))["Config"] or {}
        own = [main.get("entrypoint", image.get("Entrypoint")), main.get("command")]
        own[1] = own[1] or (None if "entrypoint" in main else image.get("Cmd"))
        command = [word for part in own for word in (shlex.split(part) if isinstance(part, str) else part or ())]
        main |= {"entrypoint": STAY_UP, "command": command or ["true"], "stdin_open": True}
        main["environment"] |= spec.environment
        if workdir := spec.workdir or (None if spec.compose or spec.image else "/app"):
            main["working_dir"] = workdir
        return DockerBox(self, spec, services, context)

    def _watch_for_kills(self) -> None:
        """A container's state does not say whether it was ended from inside or from outside."""
        ours = {"event": "kill", "label": f"{leftovers.OWNER}={self.owner}"}
        while True:
            with contextlib.suppress(Exception):
                for event in self.api.events(filters=ours, decode=True):
                    if box := self.boxes.get(event["Actor"]["Attributes"][leftovers.SANDBOX]):
                        box.killed = True
            for box in list(self.boxes.values()):  # The engine has gone away.
                box.killed = True
            time.sleep(1)


async def pipes_of(call: Callable[[Callable[[], Any]], Awaitable[Any]], attach: Callable[[], Any]) -> Pipes:
    """`attach` gives the SDK's stream to a process, and `call` runs it in a thread."""

    def own_socket() -> socket.socket:
        with contextlib.closing(stream := attach()), stream._response:
            return stream._sock.dup()  # type: ignore[no-any-return]

    reader, writer = await asyncio.open_unix_connection(sock=await call(own_socket))

    async def read() -> bytes:
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            return await reader.readexactly(int.from_bytes((await reader.readexactly(8))[4:]))
        return b""

    return Pipes(read, lambda data: None if writer.is_closing() else writer.write(data), writer.close)


class DockerBox:
    def __init__(self, engine: Docker, spec: Spec, services: dict[str, Json], context: Path | None) -> None:
        assert spec.cpus and spec.memory_mb and spec.disk_mb
        self.engine, self.spec, self._services, self._context = engine, spec, services, context
        self._call, self._api, self._id = engine.call, engine.api, secrets.token_hex(4)
        self._labels = {leftovers.OWNER: engine.owner, leftovers.SANDBOX: self._id}
        self.name, self._folder = self._name_of(spec.main), engine.state_dir / self._id
        self._cpus, self._disk = min(spec.cpus, engine.info["NCPU"]), spec.disk_mb * _MB
        self._networks: dict[str, str] = {}
        self.online = self._networkless = self.killed = False
        self._most_free, self._measured = self._free_space(), time.monotonic()

    async def start(self) -> None:
        self.engine.boxes[self._id], main = self, self._services[self.spec.main]
        if len(self._services) > 1 or main.keys() - PLAIN_KEYS:
            await self._start_with_compose()
            return
        options = {"nano_cpus": int(self._cpus * 1e9), "network_mode": "none", "log_config": {"type": "none"}}
        host = self._api.create_host_config(**self._limits(self.spec.main), **options)
        await self._call(self._api.create_container, **main, name=self.name, labels=self._labels, host_config=host)
        self._networkless = True
        await self.set_network(self.spec.network)
        await self._call(self._api.start, self.name)

    async def spawn(self, argv: list[str], user: str | None, workdir: str | None) -> Pipes:
        def attach() -> Any:
            process = self._api.exec_create(self.name, argv, stdin=True, user=user or "", workdir=workdir)
            return self._api.exec_start(process, socket=True)

        return await pipes_of(self._on_container, attach)

    async def upload(self, path: str, archive: bytes) -> None:
        def put() -> None:
            try:
                self._api.put_archive(self.name, path, archive)
            except docker.errors.APIError as error:
                if error.is_client_error():
                    raise broken(f"can't write in {path}: {error.explanation}") from None
                raise

        await self._on_container(put)

    async def download(self, path: str, max_bytes: int) -> bytes | None:
        def get() -> bytes | None:
            with contextlib.suppress(docker.errors.NotFound):
                data = bytearray()
                for chunk in self._api.get_archive(self.name, path)[0]:
                    if len(data := data + chunk) > max_bytes:
                        return None
                return bytes(data)
            return None

        if (data := await self._on_container(get)) is None:
            await self.require_present()
        return data  # type: ignore[no-any-return]

    async def set_network(self, enabled: bool) -> None:
        if enabled and self._networkless:
            await self._on_container(partial(self._api.disconnect_container_from_network, self.name, "none"))
            self._networkless = False
        if enabled != self.online:
            change = self._api.connect_container_to_network if enabled else self._api.disconnect_container_from_network
            await self._on_container(partial(change, self.name, await self._network(_OPEN)))
            self.online = enabled

    async def over_limit(self) -> str | None:
        """Most storage drivers have no quota. Measuring is slow, so it waits until the disk has filled a little."""
        free = self._free_space()
        self._most_free = max(self._most_free, free)
        if self._most_free - free < self._disk / 4 if free else time.monotonic() - self._measured < 30:
            return None
        self._most_free, self._measured = free, time.monotonic()
        ours = await self._call(self._api.containers, size=True, filters={"label": f"{leftovers.SANDBOX}={self._id}"})
        over = any(container.get("SizeRw", 0) > self._disk for container in ours)
        return f"it wrote more than {self.spec.disk_mb} MB" if over else None

    async def require_present(self) -> None:
        try:
            state = (await self._call(self._api.inspect_container, self.name))["State"]
        except MeshError as error:
            raise state_lost(f"the sandbox is gone. {error.message}") from None
        if not state["Running"]:
            await asyncio.sleep(1)  # For the news of a kill.
        self._require_not_killed()
        if not state["Running"]:
            raise broken("the sandbox has ended")

    async def remove(self) -> None:
        self.engine.boxes.pop(self._id, None)
        await self._call(leftovers.remove, self._api, f"{leftovers.SANDBOX}={self._id}")
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    async def _start_with_compose(self) -> None:
        spec, services = self.spec, {}
        for name, service in self._services.items():
            joined = service.get("networks") or ["default"]
            joined = dict(joined) if isinstance(joined, dict) else dict.fromkeys(joined)
            # Other services often install what they need as they start, which is part of the build.
            joined |= {_OPEN: None} if (spec.network if name == spec.main else spec.network_build) else {}
            own_name = self._given(name).get("container_name")
            alias = {"aliases": [own_name]} if own_name else {}
            ours = {"container_name": self._name_of(name), "cpus": self._cpus, "logging": {"driver": "none"}}
            services[name] = service | self._limits(name) | ours
            if "network_mode" not in service:
                services[name]["networks"] = {key: alias | (joined[key] or {}) for key in joined}
                for key in joined:
                    await self._network(key)
        self.online = spec.network
        if self._context:
            await asyncio.to_thread(shutil.copytree, self._context, self._folder, symlinks=True)
        privileged, path = self.engine.config.allow_privileged, self._folder / f"{self._id}.json"
        file = compose_file(spec.compose or {}, services, self._networks, self._labels, self._folder, privileged)
        self._folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(dumps(file))
        program = (
            ["docker-compose"] if await failure_of(["docker", "compose", "version"], 60) else ["docker", "compose"]
        )
        argv = [*program, "--project-name", f"rollmesh{self._id}", "--file", str(path), "up", "--detach"]
        if failure := await failure_of(argv, spec.build_timeout or self.engine.config.build_timeout):
            raise MeshError("sandbox_failed", f"Compose failed: {failure}", retryable=True)

    async def _network(self, key: str) -> str:
        """Each sandbox has its own. Docker's own address ranges are so large that they run out after thirty."""

        def create(name: str) -> str:
            pool = ipaddress.IPv4Network(self.engine.config.subnets)
            # Without an address on the bridge, the host is out of reach too.
            closed = {"internal": True, "options": {"com.docker.network.bridge.inhibit_ipv4": "true"}}
            starts = range(0, pool.num_addresses, 2 ** (32 - _SUBNET_BITS))
            for start in random.sample(starts, min(len(starts), 100)):
                ipam = {"Driver": "default", "Config": [{"Subnet": f"{pool[start]}/{_SUBNET_BITS}"}]}
                try:
                    self._api.create_network(name, ipam=ipam, labels=self._labels, **({} if key == _OPEN else closed))
                except docker.errors.APIError as error:
                    if "overlap" not in str(error):
                        raise
                else:
                    return name
            raise MeshError("sandbox_failed", f"no free addresses are left in {pool} (subnets)", retryable=True)

        if key not in self._networks:
            self._networks[key] = await self._call(create, self._name_of(f"net{len(self._networks)}"))
        return self._networks[key]

    async def _on_container(self, function: Callable[[], Any]) -> Any:
        self._require_not_killed()
        try:
            return await self._call(function)
        except MeshError:
            await self.require_present()
            raise

    def _require_not_killed(self) -> None:
        if self.killed:
            raise state_lost("a container of the sandbox was stopped from outside")

    def _given(self, service: str) -> Json:
        return self.spec.compose["services"][service] if self.spec.compose else {}

    def _limits(self, service: str) -> Json:
        memory = docker.utils.parse_bytes(memory_of(self._given(service)) or f"{self.spec.memory_mb}m")
        return {"mem_limit": memory, "memswap_limit": memory, "pids_limit": self.engine.config.max_processes}

    def _name_of(self, part: str) -> str:
        return f"{docker_name(self.spec.name)}__{docker_name(part)}__{self._id}"

    def _free_space(self) -> int:
        with contextlib.suppress(OSError):
            return shutil.disk_usage(self.engine.info["DockerRootDir"]).free
        return 0
