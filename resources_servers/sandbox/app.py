"""The sandbox server, or dev node: a queue for sandboxes, their leases, and routes to work in them."""

import asyncio
import base64
import contextlib
import io
import logging
import math
import secrets
import tarfile
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Query
from pydantic import BaseModel

from ng_core.background import Background, alongside
from ng_core.leases import Leases
from ng_core.protocol.body import Done
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request, state_lost
from ng_core.server.base import Health, Server
from ng_core.server.call import Call, JsonReply
from ng_core.server.routes import BINARY_BODY, Route
from resources_servers.hosting.sandbox_wire import (
    Command,
    Created,
    Downloaded,
    EndShell,
    Examination,
    Examined,
    Handle,
    Interruption,
    Network,
    OpenedRelay,
    Outcome,
    Place,
    RelayedCall,
    ReplyPiece,
    Spec,
    StoredContext,
    broken,
)
from resources_servers.sandbox.admission import Admission, LoadWatch, slowdown, usable_cpus
from resources_servers.sandbox.box import Box
from resources_servers.sandbox.config import SandboxConfig
from resources_servers.sandbox.http_relay import HttpRelay
from resources_servers.sandbox.providers import Providers
from resources_servers.sandbox.shells import Shells

logger = logging.getLogger(__name__)
_TAR_OVERHEAD = 20480


class SandboxLoad(BaseModel, defer_build=True):
    running: int
    queued: int
    maximum: int


class SandboxHealth(Health):
    sandboxes: SandboxLoad


@dataclass
class OpenSandbox:
    box: Box
    shells: Shells
    spec: Spec
    # A sandbox for tests has the slot and the lease of the agent's, and ends before that.
    agent: "OpenSandbox | None" = None
    examiners: list["OpenSandbox"] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)
    # Why it can't be used any more.
    fault: MeshError | None = None
    relay: HttpRelay | None = None
    starting: asyncio.Task[None] | None = None
    removal: asyncio.Task[None] | None = None

    @property
    def lease_id(self) -> str:
        return (self.agent or self).id


class SandboxServer(Server):
    kind = "resources_servers"
    config: SandboxConfig

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._providers = Providers(self.config, self.context.state_dir)
        self._slots = asyncio.Semaphore(self.config.max_containers)
        self._running = 0
        self._queued = 0
        self._sandboxes: dict[str, OpenSandbox] = {}
        self._leases = Leases[OpenSandbox](self.config.lease)
        self._background = Background()
        self._admission = Admission(len(usable_cpus()))
        await self._providers.find()
        try:
            with alongside(self._leases.expire_forever(lambda _, sandbox: self._end(sandbox))):
                yield
        finally:
            await asyncio.gather(*[self._end(sandbox) for sandbox in list(self._sandboxes.values())])

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/exec", self.run_command, limited=False),
            Route("POST", "/contexts", self.store_context, openapi_extra=BINARY_BODY),
            Route("POST", "/create", self.create_sandbox),
            Route("POST", "/examine", self.examine, limited=False),
            Route("POST", "/end_shell", self.end_shell, limited=False),
            Route("POST", "/interrupt", self.interrupt, limited=False),
            Route("POST", "/relay/open", self.open_relay, limited=False),
            Route("POST", "/relay/next", self.next_relayed_call, response_model=RelayedCall, limited=False),
            Route("POST", "/relay/reply", self.reply_to_relayed_call, limited=False),
            Route("POST", "/relay/close", self.close_relay, limited=False),
            Route("POST", "/upload", self.upload, limited=False, openapi_extra=BINARY_BODY),
            Route("POST", "/download", self.download, limited=False),
            Route("POST", "/network", self.set_network, limited=False),
            Route("POST", "/renew", self.renew, limited=False),
            Route("POST", "/close", self.close, limited=False),
        ]

    async def digests_in_use(self, stored: list[str]) -> dict[str, str]:
        return await self._providers.image_digests(stored)

    def gauges(self) -> dict[str, float]:
        return {"sandboxes_running": self._running, "sandboxes_queued": self._queued}

    async def health(self) -> SandboxHealth:
        """Answers 200 once the server is ready, with its load."""
        load = SandboxLoad(running=self._running, queued=self._queued, maximum=self.config.max_containers)
        return SandboxHealth(sandboxes=load)

    async def store_context(self, call: Call) -> StoredContext:
        """Keep the body, a tar archive of the files that a build needs."""
        return StoredContext(context=await asyncio.to_thread(self._providers.store_context, call.data))

    async def create_sandbox(self, spec: Spec) -> Created:
        """Wait for a slot, and start a sandbox."""
        self._queued += 1
        try:
            box = await self._providers.prepare(spec)
            if spec.beside is None:
                await self._slots.acquire()
                self._running += 1
            else:
                self._find(spec.beside)
        finally:
            self._queued -= 1
        sandbox = OpenSandbox(box, Shells(box), box.spec)
        await self._start(sandbox)
        self._leases.add(sandbox.id, sandbox)
        return Created(id=sandbox.id, lease=self.config.lease)

    async def examine(self, order: Examination) -> Examined:
        """Start a sandbox for tests, with this one's files."""
        async with self._using(order.id) as agent:
            if not agent.spec.examined or agent.agent:
                raise bad_request("only a sandbox that was created with `examined` can be examined")
            if not all(examiner.removal for examiner in agent.examiners):
                raise bad_request("close its last sandbox for tests first")
            live = await agent.shells.has_services()
            box = self._providers.examiner(agent.box, order, live)
            examiner = OpenSandbox(box, Shells(box), agent.spec, agent)
            agent.examiners.append(examiner)
            await self._start(examiner)
            report = {"withheld": box.report.withheld, "shared": box.report.shared}
            return Examined.model_validate({"id": examiner.id, "live": live, **report})

    async def run_command(self, order: Command) -> Outcome:
        """Run a command in one of a sandbox's shells."""
        async with self._using(order.id) as sandbox:
            if "\0" in order.command:
                raise bad_request("a command can't hold a zero byte")
            alone = order.admission == "alone"
            cpus = math.inf if alone else sandbox.spec.admitted_cpus
            async with self._admission.of(cpus) if order.admission else contextlib.nullcontext():
                if alone:
                    order.timeout *= await asyncio.to_thread(slowdown)
                with LoadWatch() as load:
                    outcome = await sandbox.shells.run(order)
                outcome.crowded = outcome.exit_code is None and load.was_crowded()
            return outcome

    async def end_shell(self, order: EndShell) -> Done:
        """End a shell, and perhaps all that it started."""
        async with self._using(order.id) as sandbox:
            await sandbox.shells.end(order.shell, order.keep_processes)
        return Done()

    async def interrupt(self, order: Interruption) -> Done:
        """End a shell's command, or else its next one. Services that the command has left behind stay."""
        self._find(order.id).shells.interrupt(order.shell)
        return Done()

    async def open_relay(self, handle: Handle) -> OpenedRelay:
        """Listen for HTTP on the sandbox's loopback. It is for the caller to take each call and to answer it."""
        async with self._using(handle.id) as sandbox:
            if sandbox.relay:
                raise bad_request("this sandbox has a relay already")
            sandbox.relay = await HttpRelay.open(sandbox.box, self.context.max_body_bytes)
            if sandbox.removal:
                sandbox.relay.close()
            return OpenedRelay(port=sandbox.relay.port)

    async def next_relayed_call(self, handle: Handle) -> JsonReply:
        """Wait for what the relay hears next."""
        sandbox = self._find(handle.id)
        try:
            return JsonReply(await _relay_of(sandbox).next_call())
        except MeshError:
            if not sandbox.fault:
                await sandbox.box.require_present()
            if sandbox.fault:
                raise sandbox.fault from None
            raise

    async def reply_to_relayed_call(self, piece: ReplyPiece) -> Done:
        """Send a part of a reply into the sandbox."""
        _relay_of(self._find(piece.id)).reply(piece)
        return Done()

    async def close_relay(self, handle: Handle) -> Done:
        """Stop listening."""
        _relay_of(self._find(handle.id)).close()
        return Done()

    async def upload(self, place: Annotated[Place, Query()], call: Call) -> Done:
        """Unpack the body, a gzipped tar archive, into a folder."""
        async with self._using(place.id) as sandbox:
            await sandbox.box.upload(place.path, call.data)
        return Done()

    async def download(self, place: Place) -> Downloaded:
        """A file's content."""
        async with self._using(place.id) as sandbox:
            data = await sandbox.box.download(place.path, place.max_bytes + _TAR_OVERHEAD)
        content = _only_file_in(data or b"", place.max_bytes)
        return Downloaded(content=None if content is None else base64.b64encode(content).decode())

    async def set_network(self, order: Network) -> Done:
        """Switch a sandbox's network on or off."""
        async with self._using(order.id) as sandbox:
            await sandbox.box.set_network(order.enabled)
        return Done()

    async def renew(self, handle: Handle) -> Done:
        """Extend a sandbox's lease."""
        self._leases.renew(self._find(handle.id).lease_id)
        return Done()

    async def close(self, handle: Handle) -> Done:
        """Remove a sandbox."""
        if sandbox := self._sandboxes.get(handle.id):
            await asyncio.shield(self._end(sandbox))
        return Done()

    async def _start(self, sandbox: OpenSandbox) -> None:
        sandbox.starting = asyncio.create_task(sandbox.box.start())
        try:
            await asyncio.shield(sandbox.starting)
        except BaseException:
            self._remove(sandbox, None)
            raise
        self._sandboxes[sandbox.id] = sandbox
        self._background.start(self._watch_limits(sandbox))

    @contextlib.asynccontextmanager
    async def _using(self, id: str) -> AsyncIterator[OpenSandbox]:
        """A sandbox takes one call at a time. If it has been ended meanwhile, that is the call's outcome."""
        sandbox = self._find(id)
        with self._leases.in_use(sandbox.lease_id):
            async with sandbox.one_at_a_time:
                if sandbox.fault:
                    raise sandbox.fault
                try:
                    yield sandbox
                except MeshError as error:
                    if error.type == ErrorType.SANDBOX_BROKEN and not sandbox.fault:
                        await sandbox.box.require_present()
                    raise sandbox.fault or error from None
        if sandbox.fault:
            raise sandbox.fault

    def _find(self, id: str) -> OpenSandbox:
        if id not in self._sandboxes:
            raise state_lost("the sandbox is gone: it was closed, its lease ran out or the server restarted")
        return self._sandboxes[id]

    async def _watch_limits(self, sandbox: OpenSandbox) -> None:
        while not sandbox.removal:
            await asyncio.sleep(1)
            with contextlib.suppress(MeshError):
                if not sandbox.removal and (reason := await sandbox.box.over_limit()):
                    self._remove(sandbox, broken(f"the sandbox was ended because {reason}"))

    def _end(self, sandbox: OpenSandbox) -> asyncio.Task[None]:
        """Forget a sandbox and those for its tests, and begin to remove them."""
        self._leases.pop(sandbox.id)
        for each in (sandbox, *sandbox.examiners):
            self._sandboxes.pop(each.id, None)
        return self._remove(sandbox, state_lost("the sandbox was closed"))

    def _remove(self, sandbox: OpenSandbox, reason: MeshError | None) -> asyncio.Task[None]:
        async def remove() -> None:
            sandbox.shells.close()
            if sandbox.relay:
                sandbox.relay.close()
            # Docker goes on when a caller hangs up, so the removal must wait for the start.
            await asyncio.gather(*filter(None, [sandbox.starting]), *examiners, return_exceptions=True)
            try:
                await sandbox.box.remove()
            except MeshError as error:
                logger.warning("a sandbox is left until this server ends: %s", error)
            finally:
                if sandbox.agent is None and sandbox.spec.beside is None:
                    self._running -= 1
                    self._slots.release()

        if sandbox.removal is None:
            examiners = [self._remove(examiner, reason) for examiner in sandbox.examiners]
            sandbox.fault = reason
            sandbox.removal = self._background.start(remove())
        return sandbox.removal


def _relay_of(sandbox: OpenSandbox) -> HttpRelay:
    if sandbox.relay is None:
        raise bad_request("this sandbox has no relay: /relay/open starts one")
    return sandbox.relay


def _only_file_in(archive: bytes, max_bytes: int) -> bytes | None:
    with contextlib.suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
        member = tar.next()
        if member and member.isfile() and member.size <= max_bytes:
            file = tar.extractfile(member)
            return file.read() if file else None
    return None
