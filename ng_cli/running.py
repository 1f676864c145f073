"""`ng_run`, `ng_serve` and `ng_status`."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

from ng_cli.console import Terminal
from ng_cli.training import conclude, follow
from ng_cli.viewer.head import HeadWithViewer
from ng_core.background import alongside
from ng_core.client.addresses import (
    HEAD,
    ServerInstance,
    given_token,
    head_url,
    http_url,
    reached_from,
    token_file,
    with_host,
)
from ng_core.config.load import MeshConfig
from ng_core.config.settings import Settings
from ng_core.jsontext import dumps
from ng_core.protocol.errors import MeshError, RunError, UsageError, did_you_mean
from ng_core.server.base import Context
from ng_core.server.guard import Access
from rollmesh.launch.choice import launcher_for
from rollmesh.launch.head import REPORT_SECONDS, client_of_head
from rollmesh.launch.layout import bind, head_is_exposed, instances_of, label
from rollmesh.launch.local import Launcher
from rollmesh.launch.reloading import ReloadingLauncher

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

logger = logging.getLogger(__name__)


async def run(config: MeshConfig, terminal: Terminal) -> int:
    if not config.servers:
        raise UsageError('there are no servers to run; pass "+config_paths=[configs/quickstart.yaml]" or your own')
    if config.settings.reload and config.settings.launcher != "local":
        raise UsageError("+reload=true watches this machine's files, so it needs +launcher=local")
    log_dir = config.settings.output_dir / "logs"
    kind = ReloadingLauncher if config.settings.reload else launcher_for(config)
    launcher = kind(config, instances_of(config), config.servers, terminal, log_dir)
    with _bind_head(config.settings) as sock:
        async with launcher, _head(config, launcher, sock, terminal, alone=False) as url:
            logger.info("Starting %s", ", ".join(config.servers))
            await launcher.until_ready()
            terminal.servers(launcher.instances)
            for instance in launcher.instances:
                if instance.status == "unreachable":
                    logger.warning("%s does not answer at %s", instance.process_name, instance.url)
            terminal.say(f"Ready. The head server is at {url}; stop with Ctrl-C.")
            await launcher.during(asyncio.Event().wait())
    return 0


async def serve(
    config: MeshConfig,
    terminal: Terminal,
    instances: list[ServerInstance] | None = None,
    describe_again: Callable[[], list[ServerInstance]] | None = None,
) -> int:
    """The last two are for a config that holds only this server's own part."""
    settings, known = config.settings, [*config.servers, HEAD]
    key = HEAD if settings.server == "head" and "head" not in known else settings.server
    if key not in known:
        problem = f"there is no server '{key}'" if key else "name the server to start, as in +server=KEY"
        raise UsageError(problem + did_you_mean(key or "", known))
    if key != HEAD and config.servers[key].valid.url:
        raise UsageError(f"'{key}' has a url, which says that it runs elsewhere")
    keys = [] if key == HEAD else [key]
    log_dir = settings.output_dir / "logs"
    launcher = Launcher(
        config,
        instances or instances_of(config),
        keys,
        terminal,
        log_dir,
        head_url=head_url(settings),
        describe_again=describe_again,
    )
    if key == HEAD:
        with _bind_head(settings) as sock:
            async with _head(config, launcher, sock, terminal, alone=True) as url:
                terminal.say(f"Ready. The head server is at {url}; stop with Ctrl-C.")
                await asyncio.Event().wait()
    if is_trainer := config.servers[key].kind == "trainer_server":
        await _until_all_answer(launcher, key, settings.startup_timeout)
    async with launcher, contextlib.aclosing(client_of_head(settings)) as mesh:
        with alongside(_report_forever(mesh, launcher.own)):
            if is_trainer:
                status = await follow(config, key, launcher, terminal)
                conclude(status, config, key, terminal)
                # Also after /stop, which a restart on failure would undo.
                return 0
            await launcher.until_ready()
            terminal.servers(launcher.own)
            terminal.say("Ready. Stop with Ctrl-C.")
            await launcher.during(asyncio.Event().wait())
    return 0


async def status(config: MeshConfig, terminal: Terminal) -> int:
    async with contextlib.aclosing(client_of_head(config.settings)) as mesh:
        try:
            await mesh.refresh()
        except MeshError as error:
            if error.type == "unauthorized":
                raise UsageError(str(error)) from None
            raise RunError(f"{error.message}. Start a mesh with ng_run, or pass +head_server.url=...") from None
        terminal.servers(mesh.instances)
        for instance in (instance for instance in mesh.instances if instance.name == "sandbox"):
            with contextlib.suppress(MeshError, TimeoutError, KeyError):
                asked = mesh.call_json(instance.process_name, "/health", replica=instance.replica, wait=False)
                load = (await asyncio.wait_for(asked, 5))["sandboxes"]
                terminal.say(
                    f"{label(instance)}: {load['running']} running, {load['queued']} queued, {load['maximum']} at most"
                )
    return 0 if all(instance.status == "ready" for instance in mesh.instances) else 1


def _bind_head(settings: Settings) -> socket.socket:
    return bind(settings.head_server.host or settings.default_host, settings.head_server.port, HEAD)


@contextlib.asynccontextmanager
async def _head(
    config: MeshConfig, launcher: Launcher, sock: socket.socket, terminal: Terminal, *, alone: bool
) -> AsyncIterator[str]:
    from ng_core.server.listen import listening

    settings = config.settings
    context = Context(HEAD, terminal.scrub, launcher.directory(), settings.max_nesting, launcher.state_dir)
    head = HeadWithViewer(context, launcher.instances, config.public, alone=alone, gateway=settings.head_server.gateway)
    access = Access(launcher.token, head_is_exposed(settings))
    if access.exposed and not given_token(settings):
        logger.info("Other machines need the mesh token, which is in %s", token_file())
    async with head.lifespan(), listening(head, sock, access):
        yield with_host(http_url(*sock.getsockname()[:2]), None)


async def _until_all_answer(launcher: Launcher, key: str, patience: float) -> None:
    """A trainer calls others as soon as it starts, and they may be started after it."""
    from ng_core.client.mesh import Mesh

    deadline = time.monotonic() + patience
    async with contextlib.aclosing(Mesh(launcher.directory(key))) as mesh:
        others = reached_from(key, launcher.instances)[1:]
        logger.info("Waiting for %s", ", ".join(others))
        for instance in [i for i in launcher.instances if i.process_name in others and not i.external]:
            while True:
                try:
                    await mesh.call(instance.process_name, "/health", replica=instance.replica)
                    break
                except MeshError as error:
                    if time.monotonic() > deadline or not (error.retryable or error.type == "unreachable"):
                        raise


async def _report_forever(mesh: "Mesh", own: list[ServerInstance]) -> None:
    complaint = None
    while True:
        try:
            await mesh.call_head("/server_instances", dumps({"instances": [i.model_dump() for i in own]}))
            complaint = None
        except MeshError as error:
            if complaint != error.type:
                logger.warning("can't report to the head server yet: %s", error.message)
            complaint = error.type
        await asyncio.sleep(REPORT_SECONDS)
