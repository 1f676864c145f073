"""Sandboxes in Docker: one container through the SDK, or several through Compose."""

import asyncio
import contextlib
import ipaddress
import os
import random
import secrets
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

from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError, state_lost
from resources_servers.hosting.sandbox_wire import Spec, broken
from resources_servers.sandbox import leftovers
from resources_servers.sandbox.box import Pipes
from resources_servers.sandbox.compose.mounts import with_own_files
from resources_servers.sandbox.compose.one_container import read_one_container
from resources_servers.sandbox.compose.program import find_compose
from resources_servers.sandbox.compose.project import OPEN_NETWORK, Project, checked
from resources_servers.sandbox.compose.reading import escaped, read_in_container, read_on_host
from resources_servers.sandbox.compose.sidecars import wait_until_up
from resources_servers.sandbox.config import SandboxConfig
from resources_servers.sandbox.images import Images, docker_name, failure_of

# The image's own command runs beside a first process that ignores signals, so the container stays up.
STAY_UP = ["bash", "-c", '"$@" & trap "" INT TERM HUP QUIT; while read -r _; do :; done', "sandbox"]
_THREADS, _MB, _SUBNET_BITS = 16, 2**20, 27
# What the SDK takes of a service under the same name, for its container and for its host config.
_CONTAINER_KEYS = ("image", "entrypoint", "command", "environment", "working_dir", "user", "hostname", "stdin_open")
_HOST_KEYS = ("tmpfs", "dns", "extra_hosts")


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
        self._readings: dict[str, asyncio.Task[Json]] = {}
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

    async def prepare(self, spec: Spec, context: Path) -> "DockerBox":
        """Read its files and get its images, which takes no slot."""
        project = await self._project(spec, context)
        main = project.services[project.main]
        if spec.image and main.get("image") == spec.image:
            main.pop("build", None)
        builds = {service.get("image"): service for service in project.services.values() if "build" in service}
        images = {}
        for name, service in project.services.items():
            # A service may name the image that another one builds.
            source = service if "build" in service else builds.get(service.get("image"), service)
            images[name] = await self.images.of(source, spec, context)
        for name, service in project.services.items():
            service["image"] = images[name]
            service.pop("build", None)
        image = (await self.call(self.api.inspect_image, main["image"]))["Config"] or {}
        entrypoint = main.get("entrypoint", image.get("Entrypoint")) or []
        command = main.get("command") or (None if "entrypoint" in main else image.get("Cmd")) or []
        main |= {"entrypoint": STAY_UP, "command": [*entrypoint, *command] or ["true"], "stdin_open": True}
        main["environment"] |= spec.environment
        if workdir := spec.workdir or (None if spec.has_compose or spec.image else "/app"):
            main["working_dir"] = workdir
        # A task's programs count the machine's CPUs whatever their quota, and expect to have them.
        main["cpus"] = spec.cpus or main["cpus"] or self.config.cpus or (None if spec.examined else 1)
        return DockerBox(self, spec.model_copy(update={"cpus": main["cpus"]}), project, context)

    async def _project(self, spec: Spec, context: Path) -> Project:
        if not spec.has_compose:
            service = {"image": spec.image or self.config.default_image, "command": ["true"]}
            return checked({"services": {spec.main: service}}, spec, context, self.config, needs_compose=False)
        if given := await asyncio.to_thread(read_one_container, spec, context):
            return checked(given, spec, context, self.config, needs_compose=False)
        key = spec.model_dump_json(include={"context", "compose", "compose_file", "compose_variables"})
        if key not in self._readings:
            self._readings[key] = asyncio.create_task(self._read_with_compose(spec, context))
        try:
            given = await asyncio.shield(self._readings[key])
        except MeshError:
            self._readings.pop(key, None)
            raise
        return checked(given, spec, context, self.config, needs_compose=True)

    async def _read_with_compose(self, spec: Spec, context: Path) -> Json:
        read = partial(read_on_host, spec, context)
        if not self.config.allow_privileged:
            image = await self.images.of({"image": self.config.default_image}, spec, None)
            labels = {leftovers.OWNER: self.owner, leftovers.SANDBOX: "reading"}
            read = partial(read_in_container, self.api, image, labels, spec, context)
        project: Json = await self.call(read)
        return project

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
    def __init__(self, engine: Docker, spec: Spec, project: Project, context: Path) -> None:
        assert spec.memory_mb and spec.disk_mb
        self.engine, self.spec, self.project, self.context = engine, spec, project, context
        self._call, self._api, self._id = engine.call, engine.api, secrets.token_hex(4)
        self._labels = {leftovers.OWNER: engine.owner, leftovers.SANDBOX: self._id}
        self.name, self._folder = self._name_of(project.main), engine.state_dir.resolve() / self._id
        self._memory = spec.memory_mb * _MB
        self._disk = spec.disk_mb * _MB
        self._timeout = spec.build_timeout or engine.config.build_timeout
        self._networks: dict[str, str] = {}
        self.online = self._networkless = self.killed = False
        self._most_free, self._measured = self._free_space(), time.monotonic()

    async def start(self) -> None:
        self.engine.boxes[self._id] = self
        project = await asyncio.to_thread(with_own_files, self.project, self.context, self._folder / "files")
        if project.needs_compose:
            await self._start_with_compose(project)
            return
        main = project.services[project.main]
        host = self._api.create_host_config(
            **self._limits(main),
            **{key: main.get(key) for key in _HOST_KEYS},
            mounts=[
                docker.types.Mount(bind["target"], bind["source"], "bind", bind.get("read_only", False))
                for bind in main["volumes"]
            ],
            nano_cpus=int(self._cpus(main) * 1e9),
            network_mode="none",
            log_config={"type": "none"},
        )
        options = {key: main[key] for key in _CONTAINER_KEYS if key in main}
        await self._call(self._api.create_container, **options, name=self.name, labels=self._labels, host_config=host)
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
            await self._on_container(partial(change, self.name, await self._network(OPEN_NETWORK)))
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

    async def _start_with_compose(self, project: Project) -> None:
        # In one order, so that no two sandboxes wait for each other's addresses.
        fixed = {key: network["ranges"] for key, network in project.networks.items() if network["ranges"]}
        for key in sorted(fixed, key=lambda key: fixed[key][0]["subnet"]):
            await self._fixed_network(key, fixed[key])
        services: dict[str, Json] = {}
        for name, service in project.services.items():
            ours = {"container_name": self._name_of(name), "labels": self._labels, "logging": {"driver": "none"}}
            services[name] = service | self._limits(service) | ours | {"cpus": self._cpus(service)}
            if "network_mode" not in service:
                services[name]["networks"] = await self._networks_of(name)
        self.online = OPEN_NETWORK in services[project.main].get("networks", {})
        file = {
            "services": services,
            "networks": {key: {"external": True, "name": name} for key, name in self._networks.items()},
            "volumes": {
                name: volume if volume.get("external") else volume | {"labels": self._labels}
                for name, volume in project.volumes.items()
            },
            "secrets": project.secrets,
            "configs": project.configs,
        }
        self._folder.mkdir(parents=True, exist_ok=True)
        (path := self._folder / "compose.json").write_bytes(escaped(file))
        program = await asyncio.to_thread(find_compose)
        argv = [program, f"--project-name=rollmesh{self._id}", f"--file={path}", "up", "--detach"]
        if failure := await failure_of(argv, self._timeout):
            raise MeshError("sandbox_failed", f"Compose failed: {failure}", retryable=True)
        sidecars = [name for name in services if name != project.main]
        await wait_until_up(
            lambda name: self._call(self._api.inspect_container, self._name_of(name)), sidecars, self._timeout
        )

    async def _networks_of(self, name: str) -> Json:
        spec, project, service = self.spec, self.project, self.project.services[name]
        joined = {key: dict(options or {}) for key, options in (service.get("networks") or {"default": None}).items()}
        # Other services often install what they need as they start, which is part of the build.
        online = spec.network if name == project.main else spec.network_build and spec.network_services
        if online and not all(project.networks.get(key, {}).get("internal") for key in joined):
            joined[OPEN_NETWORK] = {}
        for key, options in joined.items():
            await self._network(key)
            if (alias := service.get("container_name")) and alias not in project.services:
                options["aliases"] = list(dict.fromkeys([*options.get("aliases", ()), alias]))
        return joined

    async def _network(self, key: str) -> str:
        """Each sandbox has its own. Docker's own address ranges are so large that they run out after thirty."""
        if key in self._networks:
            return self._networks[key]
        pool = ipaddress.IPv4Network(self.engine.config.subnets)
        starts = range(0, pool.num_addresses, 2 ** (32 - _SUBNET_BITS))
        for start in random.sample(starts, min(len(starts), 100)):
            if await self._call(self._try_network, key, [{"subnet": f"{pool[start]}/{_SUBNET_BITS}"}]):
                return self._networks[key]
        raise MeshError("sandbox_failed", f"no free addresses are left in {pool} (subnets)", retryable=True)

    async def _fixed_network(self, key: str, ranges: list[Json]) -> None:
        """Docker gives a subnet to one network at a time, so the sandboxes that name the same one take turns."""
        deadline = time.monotonic() + self._timeout
        while not await self._call(self._try_network, key, ranges):
            # A sandbox beside another would wait for the very one that waits for it.
            if self.spec.beside or time.monotonic() > deadline or await self._call(self._others_have, ranges):
                message = f"the task's subnet {ranges[0]['subnet']} is in use by another of Docker's networks"
                raise MeshError("sandbox_failed", message, retryable=True)
            await asyncio.sleep(1)

    def _others_have(self, ranges: list[Json]) -> bool:
        """Whether a network that belongs to no sandbox has some of these addresses."""
        wanted = [ipaddress.ip_network(each["subnet"], strict=False) for each in ranges]
        others = (network for network in self._api.networks() if leftovers.OWNER not in (network["Labels"] or {}))
        taken = (each["Subnet"] for network in others for each in network["IPAM"]["Config"] or ())
        return any(ipaddress.ip_network(subnet, strict=False).overlaps(own) for subnet in taken for own in wanted)

    def _try_network(self, key: str, ranges: list[Json]) -> bool:
        """False if its addresses are taken."""
        name = self._name_of(f"net{len(self._networks)}")
        pools = [
            docker.types.IPAMPool(each["subnet"], each.get("ip_range"), each.get("gateway"), each.get("aux_addresses"))
            for each in ranges
        ]
        # Without an address on the bridge, the host is out of reach too.
        closed = {"internal": True, "options": {"com.docker.network.bridge.inhibit_ipv4": "true"}}
        ipam = docker.types.IPAMConfig(pool_configs=pools)
        try:
            self._api.create_network(name, ipam=ipam, labels=self._labels, **({} if key == OPEN_NETWORK else closed))
        except docker.errors.APIError as error:
            if "overlap" not in str(error):
                raise
            return False
        self._networks[key] = name
        return True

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

    def _cpus(self, service: Json) -> float:
        """To Docker, 0 is no limit."""
        cpus: float = min(service["cpus"] or self.spec.cpus or 0, self.engine.info["NCPU"])
        return cpus

    def _limits(self, service: Json) -> Json:
        memory = service["mem_limit"] or self._memory
        return {"mem_limit": memory, "memswap_limit": memory, "pids_limit": self.engine.config.max_processes}

    def _name_of(self, part: str) -> str:
        return f"{docker_name(self.spec.name)}__{docker_name(part)}__{self._id}"

    def _free_space(self) -> int:
        with contextlib.suppress(OSError):
            return shutil.disk_usage(self.engine.info["DockerRootDir"]).free
        return 0
