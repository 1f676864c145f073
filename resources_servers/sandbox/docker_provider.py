"""From a sandbox's description to a Docker sandbox that is ready to start: its project and its images."""

import asyncio
from functools import partial
from pathlib import Path

from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError
from resources_servers.hosting.sandbox_wire import Spec
from resources_servers.sandbox import leftovers
from resources_servers.sandbox.compose.one_container import NeedsComposeError, read_one_container
from resources_servers.sandbox.compose.program import find_compose
from resources_servers.sandbox.compose.project import Project, checked
from resources_servers.sandbox.compose.reading import read_in_container, read_on_host
from resources_servers.sandbox.docker_box import STAY_UP, DockerBox
from resources_servers.sandbox.docker_engine import DockerEngine


class DockerProvider:
    def __init__(self, engine: DockerEngine) -> None:
        self.engine = engine
        self._config = engine.config
        # Each task's file is read once: its canonical form, and whether only Compose can run it.
        self._readings: dict[str, asyncio.Task[tuple[Json, bool]]] = {}

    async def prepare(self, spec: Spec, context: Path, read_only: dict[str, Path]) -> DockerBox:
        """Read its files and get its images, which takes no slot. `read_only` has folders of the host to mount."""
        project = await self._project(spec, context)
        main = project.services[project.main]
        if spec.image and main.get("image") == spec.image:
            main.pop("build", None)
        await self._get_images(project, spec, context)
        image = (await self.engine.call(self.engine.api.inspect_image, main["image"]))["Config"] or {}
        entrypoint = main.get("entrypoint", image.get("Entrypoint")) or []
        command = main.get("command") or (None if "entrypoint" in main else image.get("Cmd")) or []
        main |= {"entrypoint": STAY_UP, "command": [*entrypoint, *command] or ["true"], "stdin_open": True}
        main["environment"] |= spec.environment
        for path, folder in read_only.items():
            main["volumes"].append({"type": "bind", "source": str(folder), "target": path, "read_only": True})
        if workdir := spec.workdir or (None if spec.has_compose or spec.image else "/app"):
            main["working_dir"] = workdir
        # A task's programs count the machine's CPUs whatever their quota, and expect to have them.
        main["cpus"] = spec.cpus or main["cpus"] or self._config.cpus or (None if spec.examined else 1)
        return DockerBox(self.engine, spec.model_copy(update={"cpus": main["cpus"]}), project, context)

    async def _get_images(self, project: Project, spec: Spec, context: Path) -> None:
        """Afterwards each service names an image on this machine, and has no build."""
        builds = {service.get("image"): service for service in project.services.values() if "build" in service}
        images = {}
        for name, service in project.services.items():
            # A service may name the image that another one builds.
            source = service if "build" in service else builds.get(service.get("image"), service)
            images[name] = await self.engine.images.of(source, spec, context)
        for name, service in project.services.items():
            service["image"] = images[name]
            service.pop("build", None)

    async def _project(self, spec: Spec, context: Path) -> Project:
        if not spec.has_compose:
            service = {"image": spec.image or self._config.default_image, "command": ["true"]}
            return checked({"services": {spec.main: service}}, spec, context, self._config, needs_compose=False)
        key = spec.model_dump_json(include={"context", "compose", "compose_file", "compose_variables"})
        if key not in self._readings:
            self._readings[key] = asyncio.create_task(self._read(spec, context))
        try:
            given, needs_compose = await asyncio.shield(self._readings[key])
        except MeshError:
            self._readings.pop(key, None)
            raise
        return checked(given, spec, context, self._config, needs_compose)

    async def _read(self, spec: Spec, context: Path) -> tuple[Json, bool]:
        try:
            return await asyncio.to_thread(read_one_container, spec, context), False
        except NeedsComposeError as cause:
            await asyncio.to_thread(find_compose, f"{spec.name}, whose Compose file has {cause},")
        return await self._read_with_compose(spec, context), True

    async def _read_with_compose(self, spec: Spec, context: Path) -> Json:
        read = partial(read_on_host, spec, context)
        if not self._config.allow_privileged:
            image = await self.engine.images.of({"image": self._config.default_image}, spec, None)
            labels = {leftovers.OWNER: self.engine.owner, leftovers.SANDBOX: "reading"}
            read = partial(read_in_container, self.engine.api, image, labels, spec, context)
        project: Json = await self.engine.call(read)
        return project
