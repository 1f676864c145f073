"""Sandboxes in Docker: one container through the SDK, or several through Compose."""

import asyncio
import contextlib
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import docker

from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, state_lost
from resources_servers.hosting.sandbox_wire import Spec, broken
from resources_servers.sandbox import leftovers
from resources_servers.sandbox.box import Pipes
from resources_servers.sandbox.compose.mounts import with_own_files
from resources_servers.sandbox.compose.program import find_compose
from resources_servers.sandbox.compose.project import OPEN_NETWORK, Project
from resources_servers.sandbox.compose.reading import escaped
from resources_servers.sandbox.compose.sidecars import wait_until_up
from resources_servers.sandbox.docker_engine import DockerEngine, pipes_of
from resources_servers.sandbox.docker_networks import Networks
from resources_servers.sandbox.images import docker_name, failure_of

# The image's own command runs beside a first process that ignores signals, so the container stays up.
STAY_UP = ["bash", "-c", '"$@" & trap "" INT TERM HUP QUIT; while read -r _; do :; done', "sandbox"]
_MB = 2**20
_NOBODY = "65534"
# What the SDK takes of a service under the same name, for its container and for its host config.
_CONTAINER_KEYS = ("image", "entrypoint", "command", "environment", "working_dir", "user", "hostname", "stdin_open")
_HOST_KEYS = ("tmpfs", "dns", "extra_hosts")


class DockerBox:
    def __init__(self, engine: DockerEngine, spec: Spec, project: Project, context: Path) -> None:
        assert spec.memory_mb and spec.disk_mb
        self.engine = engine
        self.spec = spec
        self.project = project
        self.context = context
        self._call = engine.call
        self._api = engine.api
        self._id = secrets.token_hex(4)
        self._labels = {leftovers.OWNER: engine.owner, leftovers.SANDBOX: self._id}
        self.name = self._name_of(project.main)
        self._folder = engine.state_dir.resolve() / self._id
        self._memory = spec.memory_mb * _MB
        self._disk = spec.disk_mb * _MB
        self._timeout = spec.build_timeout or engine.config.build_timeout
        self._networks = Networks(engine, self._labels, self._name_of)
        self.online = False
        self._networkless = False
        self._killed = threading.Event()
        self._most_free = self._free_space()
        self._measured = time.monotonic()

    async def start(self) -> None:
        self.engine.kills[self._id] = self._killed
        project = await asyncio.to_thread(with_own_files, self.project, self.context, self._folder / "files")
        if project.needs_compose:
            await self._start_with_compose(project)
        else:
            await self._start_one_container(project)
        awaited = [name for name in project.services if name != project.main]
        if self.spec.wait_until_healthy and "Health" in (await self._inspect(project.main))["State"]:
            awaited.append(project.main)
        await wait_until_up(self._inspect, awaited, self._timeout)

    async def spawn(self, argv: list[str], user: str | None, workdir: str | None) -> Pipes:
        def attach() -> Any:
            process = self._api.exec_create(self.name, argv, stdin=True, user=user or "", workdir=workdir)
            return self._api.exec_start(process, socket=True)

        return await pipes_of(self._on_container, attach)

    async def spawn_beside(self, argv: list[str]) -> Pipes:
        """It gets a container of `default_image`, so the task's image needs nothing for it."""
        image = await self.engine.images.of({"image": self.engine.config.default_image}, self.spec, None)
        name = self._name_of(f"beside-{secrets.token_hex(2)}")
        host = self._api.create_host_config(
            **self._limits({"mem_limit": None}),
            network_mode=f"container:{self.name}",
            cap_drop=["ALL"],
            read_only=True,
            log_config={"type": "none"},
        )
        options = {"entrypoint": argv, "user": _NOBODY, "stdin_open": True, "labels": self._labels}
        await self._on_container(partial(self._api.create_container, image, name=name, host_config=host, **options))
        streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
        pipes = await pipes_of(self._call, partial(self._api.attach_socket, name, streams))
        try:
            await self._on_container(partial(self._api.start, name))
        except BaseException:
            pipes.close()
            raise
        return pipes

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
                    data += chunk
                    if len(data) > max_bytes:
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
            await self._on_container(partial(change, self.name, await self._networks.ensure(OPEN_NETWORK)))
            self.online = enabled

    async def over_limit(self) -> str | None:
        """Most storage drivers have no quota. Measuring is slow, so it waits until the disk has filled a little."""
        free = self._free_space()
        self._most_free = max(self._most_free, free)
        if self._most_free - free < self._disk / 4 if free else time.monotonic() - self._measured < 30:
            return None
        self._most_free = free
        self._measured = time.monotonic()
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
        self.engine.kills.pop(self._id, None)
        await self._call(leftovers.remove, self._api, f"{leftovers.SANDBOX}={self._id}")
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    async def _start_one_container(self, project: Project) -> None:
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

    async def _start_with_compose(self, project: Project) -> None:
        # A sandbox beside another would wait for the very one that waits for it.
        patience = 0 if self.spec.beside else self._timeout
        # In one order, so that no two sandboxes wait for each other's addresses.
        fixed = {key: network["ranges"] for key, network in project.networks.items() if network["ranges"]}
        for key in sorted(fixed, key=lambda key: fixed[key][0]["subnet"]):
            await self._networks.create_fixed(key, fixed[key], patience)
        services: dict[str, Json] = {}
        for name, service in project.services.items():
            ours = {"container_name": self._name_of(name), "labels": self._labels, "logging": {"driver": "none"}}
            services[name] = service | self._limits(service) | ours | {"cpus": self._cpus(service)}
            if "network_mode" not in service:
                services[name]["networks"] = await self._networks_of(name)
        self.online = OPEN_NETWORK in services[project.main].get("networks", {})
        file = {
            "services": services,
            "networks": {key: {"external": True, "name": name} for key, name in self._networks.names.items()},
            "volumes": {
                name: volume if volume.get("external") else volume | {"labels": self._labels}
                for name, volume in project.volumes.items()
            },
            "secrets": project.secrets,
            "configs": project.configs,
        }
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / "compose.json"
        path.write_bytes(escaped(file))
        program = await asyncio.to_thread(find_compose)
        argv = [program, f"--project-name=rollmesh{self._id}", f"--file={path}", "up", "--detach"]
        if failure := await failure_of(argv, self._timeout):
            raise MeshError(ErrorType.SANDBOX_FAILED, f"Compose failed: {failure}")

    async def _inspect(self, service: str) -> Json:
        container: Json = await self._call(self._api.inspect_container, self._name_of(service))
        return container

    async def _networks_of(self, name: str) -> Json:
        spec = self.spec
        project = self.project
        service = self.project.services[name]
        joined = {key: dict(options or {}) for key, options in (service.get("networks") or {"default": None}).items()}
        # Other services often install what they need as they start, which is part of the build.
        online = spec.network if name == project.main else spec.network_build and spec.network_services
        if online and not all(project.networks.get(key, {}).get("internal") for key in joined):
            joined[OPEN_NETWORK] = {}
        for key, options in joined.items():
            await self._networks.ensure(key)
            alias = service.get("container_name")
            if alias and alias not in project.services:
                options["aliases"] = list(dict.fromkeys([*options.get("aliases", ()), alias]))
        return joined

    async def _on_container(self, function: Callable[[], Any]) -> Any:
        self._require_not_killed()
        try:
            return await self._call(function)
        except MeshError:
            await self.require_present()
            raise

    def _require_not_killed(self) -> None:
        if self._killed.is_set():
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
