"""The sandbox server, or dev node: a queue for sandboxes, their leases, and routes to work in them."""

import asyncio
import base64
import contextlib
import io
import logging
import math
import secrets
import tarfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ng_core.background import Background
from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError, bad_request, state_lost
from ng_core.protocol.wire import check
from ng_core.server.base import Call, Route, Server
from resources_servers.hosting.sandbox_wire import (
    BROKEN,
    Command,
    EndShell,
    Examination,
    Examined,
    Handle,
    Network,
    Place,
    Spec,
    broken,
)
from resources_servers.sandbox.admission import Admission, LoadWatch, slowdown, usable_cpus
from resources_servers.sandbox.box import Box
from resources_servers.sandbox.config import SandboxConfig
from resources_servers.sandbox.providers import Providers
from resources_servers.sandbox.shells import Shells

logger = logging.getLogger(__name__)
_TAR_OVERHEAD = 20480


@dataclass
class Lease:
    box: Box
    shells: Shells
    spec: Spec
    # A sandbox for tests has the slot and the lease of the agent's, and ends before that.
    agent: "Lease | None" = None
    examiners: list["Lease"] = field(default_factory=list)
    renewed: float = field(default_factory=time.monotonic)
    one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)
    # Why it can't be used any more.
    fault: MeshError | None = None
    starting: asyncio.Task[None] | None = None
    removal: asyncio.Task[None] | None = None


class SandboxServer(Server):
    kind = "resources_servers"
    config: SandboxConfig

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._providers = Providers(self.config, self.context.state_dir)
        self._slots, self._running, self._queued = asyncio.Semaphore(self.config.max_containers), 0, 0
        self._leases: dict[str, Lease] = {}
        self._background = Background()
        self._admission = Admission(len(usable_cpus()))
        await self._providers.find()
        try:
            yield
        finally:
            await asyncio.gather(*map(self._end, list(self._leases)))

    def routes(self) -> list[Route]:
        def on_sandbox(path: str, body: type[Handle], work: Any, summary: str) -> Route:
            return Route("POST", path, partial(self._use, body, work), body, summary=summary, limited=False)

        return [
            Route("POST", "/contexts", self._store_context, summary="A tar archive of the files that a build needs"),
            Route("POST", "/create", self._create, Spec, summary="Wait for a slot, and start a sandbox"),
            on_sandbox("/exec", Command, self._execute, "Run a command in one of its shells"),
            on_sandbox("/examine", Examination, self._examine, "Start a sandbox for tests, with this one's files"),
            on_sandbox("/end_shell", EndShell, _end_shell, "End a shell, and perhaps all that it started"),
            on_sandbox("/upload", Place, _upload, "Unpack the body, a gzipped tar archive, into ?id&path"),
            on_sandbox("/download", Place, _download, "A file's content in base64, or null"),
            on_sandbox("/network", Network, _set_network, "Switch its network on or off"),
            Route("POST", "/renew", self._renew, Handle, summary="Extend its lease", limited=False),
            Route("POST", "/close", self._close, Handle, summary="Remove it", limited=False),
        ]

    async def digests_in_use(self, stored: list[str]) -> dict[str, str]:
        return await self._providers.image_digests(stored)

    def gauges(self) -> dict[str, float]:
        return {"sandboxes_running": self._running, "sandboxes_queued": self._queued}

    async def health(self, call: Call) -> Json:
        load = {"running": self._running, "queued": self._queued, "maximum": self.config.max_containers}
        return {"status": "ok", "sandboxes": load}

    async def _store_context(self, call: Call) -> Json:
        return {"context": await asyncio.to_thread(self._providers.store_context, call.body)}

    async def _create(self, call: Call) -> Json:
        spec = check(Spec, call.json())
        self._queued += 1
        try:
            box = await self._providers.prepare(spec)
            if spec.beside is None:
                await self._slots.acquire()
                self._running += 1
            else:
                self._lease(spec.beside)
        finally:
            self._queued -= 1
        return {"id": await self._start(Lease(box, Shells(box), box.spec)), "lease": self.config.lease}

    async def _examine(self, agent: Lease, order: Examination, call: Call) -> Json:
        if not agent.spec.examined or agent.agent:
            raise bad_request("only a sandbox that was created with `examined` can be examined")
        if not all(examiner.removal for examiner in agent.examiners):
            raise bad_request("close its last sandbox for tests first")
        live = await agent.shells.has_services()
        box = self._providers.examiner(agent.box, order, live)
        lease = Lease(box, Shells(box), agent.spec, agent)
        agent.examiners.append(lease)
        id = await self._start(lease)
        report = {"withheld": box.report.withheld, "shared": box.report.shared}
        return Examined.model_validate({"id": id, "live": live, **report}).model_dump()

    async def _execute(self, lease: Lease, order: Command, call: Call) -> Json:
        if "\0" in order.command:
            raise bad_request("a command can't hold a zero byte")
        alone = order.admission == "alone"
        cpus = math.inf if alone else lease.spec.admitted_cpus
        async with self._admission.of(cpus) if order.admission else contextlib.nullcontext():
            if alone:
                order.timeout *= await asyncio.to_thread(slowdown)
            with LoadWatch() as load:
                outcome = await lease.shells.run(order)
            outcome.crowded = outcome.exit_code is None and load.was_crowded()
        return outcome.model_dump()

    async def _start(self, lease: Lease) -> str:
        id = secrets.token_hex(12)
        starting = lease.starting = asyncio.create_task(lease.box.start())
        try:
            await asyncio.shield(starting)
        except BaseException:
            self._remove(lease, None)
            raise
        lease.renewed, self._leases[id] = time.monotonic(), lease
        self._background.start(self._watch(id, lease))
        return id

    async def _use(self, body: type[Handle], work: Callable[[Lease, Any, Call], Awaitable[Any]], call: Call) -> Any:
        order = check(body, call.query or call.json())
        lease = self._lease(order.id)
        async with lease.one_at_a_time:
            try:
                result = None if lease.fault else await work(lease, order, call)
            except MeshError as error:
                if error.type == BROKEN and not lease.fault:
                    await lease.box.require_present()
                raise lease.fault or error from None
            finally:
                lease.renewed = time.monotonic()
        if lease.fault:
            raise lease.fault
        return result or {}

    async def _renew(self, call: Call) -> Json:
        self._lease(check(Handle, call.json()).id).renewed = time.monotonic()
        return {}

    async def _close(self, call: Call) -> Json:
        await self._end(check(Handle, call.json()).id)
        return {}

    def _lease(self, id: str) -> Lease:
        if id not in self._leases:
            raise state_lost("the sandbox is gone: it was closed, its lease ran out or the server restarted")
        return self._leases[id]

    async def _watch(self, id: str, lease: Lease) -> None:
        while id in self._leases:
            await asyncio.sleep(1)
            holder = lease.agent or lease
            is_busy = any(each.one_at_a_time.locked() for each in (holder, *holder.examiners))
            if time.monotonic() - holder.renewed > self.config.lease and not is_busy:
                await self._end(id)
            with contextlib.suppress(MeshError):
                if not lease.fault and (reason := await lease.box.over_limit()):
                    self._remove(lease, broken(f"the sandbox was ended because {reason}"))

    async def _end(self, id: str) -> None:
        if lease := self._leases.pop(id, None):
            await asyncio.shield(self._remove(lease, state_lost("the sandbox was closed")))

    def _remove(self, lease: Lease, reason: MeshError | None) -> asyncio.Task[None]:
        async def remove() -> None:
            lease.shells.close()
            # Docker goes on when a caller hangs up, so the removal must wait for the start.
            await asyncio.gather(*filter(None, [lease.starting]), *examiners, return_exceptions=True)
            try:
                await lease.box.remove()
            except MeshError as error:
                logger.warning("a sandbox is left until this server ends: %s", error)
            finally:
                if lease.agent is None and lease.spec.beside is None:
                    self._running -= 1
                    self._slots.release()

        if lease.removal is None:
            examiners = [self._remove(examiner, reason) for examiner in lease.examiners]
            lease.fault = reason
            lease.removal = self._background.start(remove())
        return lease.removal


async def _end_shell(lease: Lease, order: EndShell, call: Call) -> None:
    await lease.shells.end(order.shell, order.keep_processes)


async def _upload(lease: Lease, order: Place, call: Call) -> None:
    await lease.box.upload(order.path, call.body)


async def _download(lease: Lease, order: Place, call: Call) -> Json:
    data = await lease.box.download(order.path, order.max_bytes + _TAR_OVERHEAD)
    with contextlib.suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(data or b""), mode="r:") as tar:
        if (member := tar.next()) and member.isfile() and member.size <= order.max_bytes:
            return {"content": base64.b64encode(tar.extractfile(member).read()).decode()}  # type: ignore[union-attr]
    return {"content": None}


async def _set_network(lease: Lease, order: Network, call: Call) -> None:
    await lease.box.set_network(order.enabled)
