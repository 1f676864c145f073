"""The head server: it says where the servers are and how they are doing. No rollout passes through it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from fastapi import Response
from fastapi.responses import PlainTextResponse
from starlette.routing import BaseRoute

from ng_core.background import alongside
from ng_core.client.addresses import http_url, is_loopback, with_host
from ng_core.client.directory import ServerInstance
from ng_core.config.dump import to_yaml
from ng_core.config.paths import PACKAGE_ROOT
from ng_core.config.schema import ServerConfig
from ng_core.jsontext import Json
from ng_core.protocol.body import Body, Done
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.server.base import Context, Health, Server
from ng_core.server.call import Call, JsonReply
from ng_core.server.routes import Route
from rollmesh.launch.layout import label

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh


REPORT_SECONDS = 0.5
_MISSED_AFTER_SECONDS = 5
_PROBE_SECONDS = 2
RelayedPage = Literal["health", "metrics", "usage", "status", "inputs"]


class Heartbeat(Body):
    instances: list[ServerInstance]


class Head(Server):
    """Beside a launcher it shares that one's `instances`. Alone, it learns of them from their reports."""

    def __init__(
        self, context: Context, instances: list[ServerInstance], public: Json, *, alone: bool, gateway: bool = False
    ) -> None:
        super().__init__(ServerConfig(), context)
        self.list_only(instances)
        self._public = public
        self._alone = alone
        self._gateway = gateway
        self._heard: dict[str, float] = {}

    def list_only(self, instances: list[ServerInstance]) -> None:
        self._instances = {label(instance): instance for instance in instances}

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        external = [instance for instance in self._instances.values() if instance.external]
        try:
            with alongside(*(_probe_forever(self._mesh, instance) for instance in external)):
                yield
        finally:
            if "_mesh" in vars(self):
                await self._mesh.aclose()

    @cached_property
    def _mesh(self) -> "Mesh":
        """Made at its first use, because loading the HTTP library would slow the start."""
        return self.context.connect()

    def routes(self) -> list[BaseRoute]:
        routes: list[BaseRoute] = [
            Route("GET", "/server_instances", self.list_instances),
            Route("GET", "/global_config_dict_yaml", self.show_config),
        ]
        if self._alone:
            routes.append(Route("POST", "/server_instances", self.take_heartbeat))
        if self._gateway:
            routes.append(
                Route("GET", "/servers/{name}/{page}", self.relay, response_model=Json, other_replies=("text/plain",))
            )
        return routes

    async def health(self) -> Health:
        """Answers 200 once all servers are ready."""
        if waiting := sum(instance.status != "ready" for instance in self._current()):
            raise MeshError(ErrorType.NOT_READY, f"servers not ready: {waiting}", retry_after=1)
        return Health()

    async def list_instances(self, call: Call) -> list[ServerInstance]:
        """Every replica of every server."""
        host = call.header_values.get("host", "")
        # A server that listens on all of this machine's addresses is where the caller found us.
        here = urlsplit(f"//{host}").hostname
        listed = self._current()
        if self._gateway and here and here != urlsplit(self.context.directory.head_url or "").hostname:
            listed = [_from_outside(instance, here, host) for instance in listed]
        return [i.model_copy(update={"url": i.url and self.context.scrub(with_host(i.url, here))}) for i in listed]

    async def relay(self, name: str, page: RelayedPage, call: Call) -> Response:
        """A page of a server that has no published port."""
        instance = self._instances.get(name)
        if instance is None or instance.external:
            raise MeshError(ErrorType.NOT_FOUND, f"this mesh starts no server '{name}'")
        path = f"/{page}?{call.query_params}"
        reply = await self._mesh.call(instance.process_name, path, replica=instance.replica, wait=False)
        return PlainTextResponse(reply) if page == "metrics" else JsonReply(reply)

    async def show_config(self) -> str:
        """The config as YAML, without secrets."""
        return to_yaml(self._public)

    async def take_heartbeat(self, heartbeat: Heartbeat, call: Call) -> Done:
        """`ng_serve` says here how its replicas are doing."""
        for instance in heartbeat.instances:
            name = label(instance)
            known = self._instances.get(name)
            if known is None or known.external:
                raise bad_request(f"the head server's config starts no server '{name}'")
            if instance.url and call.client and not is_loopback(call.client.host):
                instance.url = with_host(instance.url, call.client.host)
            self._instances[name] = instance
            self._heard[name] = time.monotonic()
        return Done()

    def _current(self) -> list[ServerInstance]:
        for name, heard in self._heard.items():
            if time.monotonic() - heard > _MISSED_AFTER_SECONDS:
                self._instances[name].status = "unreachable"
        return [instance for instance in self._instances.values() if not self._is_idle_trainer(instance)]

    def _is_idle_trainer(self, instance: ServerInstance) -> bool:
        """Under `ng_serve` a trainer comes and goes, and the mesh is whole without it."""
        silent = label(instance) not in self._heard or instance.status == "unreachable"
        return self._alone and instance.server_type == "trainer_server" and not instance.external and silent


def _from_outside(instance: ServerInstance, host: str, head: str) -> ServerInstance:
    """Agents are published under their own ports, and the other servers can be watched through the head."""
    url = instance.url
    datasets = [entry | {"jsonl_fpath": _short(entry["jsonl_fpath"])} for entry in instance.datasets]
    if url and not instance.external:
        published = instance.server_type == "responses_api_agents"
        url = http_url(host, urlsplit(url).port or 80) if published else f"http://{head}/servers/{label(instance)}"
    return instance.model_copy(update={"url": url, "datasets": datasets})


def _short(name: str) -> str:
    """The caller has its own copy of the shipped files, and its own path to the working folder."""
    root = next((root for root in (PACKAGE_ROOT, Path.cwd()) if Path(name).is_relative_to(root)), None)
    return str(Path(name).relative_to(root)) if root else name


async def _probe_forever(mesh: "Mesh", instance: ServerInstance) -> None:
    while True:
        try:
            async with asyncio.timeout(_MISSED_AFTER_SECONDS):
                await mesh.call(instance.process_name, "/health", replica=instance.replica, wait=False)
            instance.status = "ready"
        except (MeshError, TimeoutError) as error:
            # A foreign server may have no such route, but it has answered.
            instance.status = "ready" if getattr(error, "status", 500) < 500 else "unreachable"
        await asyncio.sleep(_PROBE_SECONDS)
