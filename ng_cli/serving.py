"""`ng_serve`: one server of a config, or its head server, until Ctrl-C."""

import asyncio
import contextlib
from collections.abc import Callable

from ng_cli.console import Terminal
from ng_cli.training import TrainingTable
from ng_cli.viewer.head import HeadWithViewer
from ng_core.background import alongside
from ng_core.client.addresses import head_url
from ng_core.client.directory import HEAD, ServerInstance
from ng_core.config.load import MeshConfig
from rollmesh.handover.of_training import TrainingHandover
from rollmesh.launch.head_client import client_of_head
from rollmesh.launch.head_listener import bind_head, serving_head
from rollmesh.launch.joining import key_to_serve, report_forever, until_all_answer
from rollmesh.launch.layout import instances_of
from rollmesh.launch.local import Launcher
from rollmesh.training import folder_of, follow


async def serve(
    config: MeshConfig,
    terminal: Terminal,
    instances: list[ServerInstance] | None = None,
    describe_again: Callable[[], list[ServerInstance]] | None = None,
) -> int:
    """The last two are for a config that holds only this server's own part."""
    key = key_to_serve(config)
    launcher = Launcher(
        config,
        instances or instances_of(config),
        [] if key == HEAD else [key],
        terminal,
        config.settings.output_dir / "logs",
        head_url=head_url(config.settings),
        describe_again=describe_again,
    )
    if key == HEAD:
        await _serve_head(config, launcher, terminal)
    else:
        await _serve_server(config, key, launcher, terminal)
    # Also for a trainer after /stop, which a restart on failure would undo.
    return 0


async def _serve_head(config: MeshConfig, launcher: Launcher, terminal: Terminal) -> None:
    with bind_head(config.settings) as sock:
        async with serving_head(HeadWithViewer, config, launcher, sock, alone=True) as url:
            terminal.say(f"Ready. The head server is at {url}; stop with Ctrl-C.")
            await asyncio.Event().wait()


async def _serve_server(config: MeshConfig, key: str, launcher: Launcher, terminal: Terminal) -> None:
    spec = config.servers[key]
    handover = None
    if spec.kind == "trainer_server":
        handover = TrainingHandover(config, spec, launcher.instances, folder_of(spec, config))
        await until_all_answer(launcher, key, config.settings.startup_timeout)
    async with launcher, contextlib.aclosing(client_of_head(config.settings)) as mesh:
        with alongside(report_forever(mesh, launcher.own)):
            if handover:
                table = TrainingTable(config, spec, terminal)
                table.conclude(await follow(spec, launcher, table, handover))
                return
            await launcher.until_ready()
            terminal.servers(launcher.own)
            terminal.say("Ready. Stop with Ctrl-C.")
            await launcher.during(asyncio.Event().wait())
