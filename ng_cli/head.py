"""The head server: it says where the servers are and how they are doing. No rollout passes through it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ng_cli.console import label
from ng_core.addresses import ServerInstance, is_loopback, with_host
from ng_core.config.dump import to_yaml
from ng_core.config.schema import ServerConfig
from ng_core.errors import MeshError, bad_request
from ng_core.jsontext import Json, dumps
from ng_core.server.base import Call, Context, Route, Server
from ng_core.wire import Body, check

if TYPE_CHECKING:
    from ng_core.mesh import Mesh

REPORT_SECONDS = 0.5
_MISSED_AFTER_SECONDS = 5
_PROBE_SECONDS = 2


class Report(Body):
    instances: list[ServerInstance]


class Head(Server):
    """Beside a launcher it shares that one's `instances`. Alone, it learns of them from their reports."""

    def __init__(self, context: Context, instances: list[ServerInstance], public: Json, *, alone: bool) -> None:
        super().__init__(ServerConfig(), context)
        self._instances = {label(instance): instance for instance in instances}
        self._public, self._alone = public, alone
        self._heard: dict[str, float] = {}

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        external = [instance for instance in self._instances.values() if instance.external]
        if not external:
            yield
            return
        mesh = self.context.connect()
        probes = [asyncio.create_task(_probe_forever(mesh, instance)) for instance in external]
        try:
            yield
        finally:
            for probe in probes:
                probe.cancel()
            await mesh.aclose()

    def routes(self) -> list[Route]:
        routes = [
            Route("GET", "/server_instances", self.list_instances, summary="Every replica of every server"),
            Route("GET", "/global_config_dict_yaml", self.show_config, summary="The config, without secrets"),
        ]
        report = Route("POST", "/server_instances", self.take_report, Report, summary="ng_serve's heartbeat")
        return [*routes, report] if self._alone else routes

    async def health(self, call: Call) -> Json:
        if waiting := sum(instance.status != "ready" for instance in self._current()):
            raise MeshError("not_ready", f"servers not ready: {waiting}", status=503, retryable=True, retry_after=1)
        return await super().health(call)

    async def list_instances(self, call: Call) -> list[Json]:
        # A server that listens on all of this machine's addresses is where the caller found us.
        here = urlsplit("//" + call.headers.get("host", "")).hostname
        return [i.model_dump() | {"url": i.url and self.context.scrub(with_host(i.url, here))} for i in self._current()]

    async def show_config(self, call: Call) -> bytes:
        return dumps(to_yaml(self._public))

    async def take_report(self, call: Call) -> Json:
        for instance in check(Report, call.json()).instances:
            known = self._instances.get(label(instance))
            if known is None or known.external:
                raise bad_request(f"the head server's config starts no server '{label(instance)}'")
            if instance.url and not is_loopback(call.client_host):
                instance.url = with_host(instance.url, call.client_host)
            self._instances[label(instance)], self._heard[label(instance)] = instance, time.monotonic()
        return {}

    def _current(self) -> list[ServerInstance]:
        for name, heard in self._heard.items():
            if time.monotonic() - heard > _MISSED_AFTER_SECONDS:
                self._instances[name].status = "unreachable"
        return list(self._instances.values())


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
