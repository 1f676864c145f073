"""`ng_view`."""

import asyncio
import contextlib
import importlib.util
import os
import sys
import threading
import webbrowser
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path

from ng_cli.console import Terminal
from ng_cli.viewer import figures, queries
from ng_cli.viewer.open_runs import OpenRuns
from ng_cli.viewer.run import Run
from ng_cli.viewer.server import MeshRelay, Viewer
from ng_cli.viewer.tokens import tokenizer_file
from ng_core.client.addresses import http_url
from ng_core.client.directory import directory
from ng_core.client.mesh_token import mesh_token
from ng_core.config.load import MeshConfig
from ng_core.config.settings import LOOPBACK, Settings
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, missing_extra
from ng_core.server.base import Context, Server
from ng_core.server.guard import Access
from ng_core.server.listen import listening
from ng_core.socket_owners import owners_are_known
from rollmesh.launch.layout import bind
from rollmesh.results.rows import preview
from rollmesh.tuning import tune_gc

_USUAL_PORT = 11100
_REFRESH_SECONDS = 0.5
_MEANS = {"": "mean reward", "train": "mean training reward", "validation": "mean held-out reward"}


async def view(config: MeshConfig, terminal: Terminal, paths: list[str]) -> int:
    settings = config.settings
    options = config.settings.viewer
    context = Context("viewer", terminal.scrub, directory(settings), settings.max_nesting, Path())
    if not paths:
        return await _view_mesh(config, context, terminal)
    if options.tokenizer and not importlib.util.find_spec("tokenizers"):
        raise UsageError(missing_extra("tokenizer", "viewer.tokenizer"))
    if options.tokenizer and not tokenizer_file(options.tokenizer):
        raise UsageError(f"viewer.tokenizer: {options.tokenizer} is no folder or cached model with a tokenizer.json")
    # A saved row holds a task and a response, each of which may be as large as the limit.
    runs = OpenRuns(list(map(Path, paths)), 2 * settings.max_body_bytes)
    async with _serving(Viewer(context, runs, options.tokenizer), settings, terminal):
        tune_gc()
        await runs.refresh()
        for opened in runs:
            _summarise(opened.run, terminal)
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            await runs.refresh()


async def _view_mesh(config: MeshConfig, context: Context, terminal: Terminal) -> int:
    from rollmesh.launch.head_client import client_of_head

    async with contextlib.aclosing(client_of_head(config.settings)) as mesh:
        try:
            await mesh.refresh()
        except MeshError as error:
            fix = "Name a rollouts file or a training folder, or start a mesh with ng_run to watch that"
            raise UsageError(
                str(error) if error.type == ErrorType.UNAUTHORIZED else f"{fix}: {error.message}"
            ) from None
        async with _serving(MeshRelay(context, mesh), config.settings, terminal):
            await asyncio.Event().wait()
    return 0


@contextlib.asynccontextmanager
async def _serving(server: Server, settings: Settings, terminal: Terminal) -> AsyncIterator[None]:
    """It is always on loopback, where its owner needs no token."""
    options = settings.viewer
    access = Access(mesh_token(settings, create=not owners_are_known()), exposed=False)
    try:
        sock = bind(LOOPBACK, _USUAL_PORT if options.port is None else options.port, "viewer")
    except UsageError:
        if options.port is not None:
            raise
        sock = bind(LOOPBACK, 0, "viewer")
    with sock:
        url = http_url(*sock.getsockname())
        async with listening(server, sock, access):
            terminal.say(f"Ready. The viewer is at {url}; stop with Ctrl-C.")
            # Without a desktop, a text browser would take over the terminal.
            desktop = sys.platform == "darwin" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}
            if options.open and desktop and terminal.out.is_terminal:
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            yield


def _summarise(run: Run, terminal: Terminal) -> None:
    entries = run.entries()
    outcomes = Counter(entry.outcome for entry in entries)
    summary = f"{outcomes['scored']} scored, {outcomes['failed']} failed"
    if outcomes["unscored"]:
        summary += f", {outcomes['unscored']} without a reward"
    for reward in figures.reward_means(entries, run.curves()):
        if reward["mean"] is not None:
            summary += f", {_MEANS[reward['split']]} {reward['mean']:.4g}"
        if bounds := reward["range"]:
            summary += f" ({bounds[0]:.4g} to {bounds[1]:.4g} with the failed ones)"
    terminal.say(f"{run.path}: {summary}")
    if note := queries.unsaved_note(entries, run.curves()):
        terminal.say(f"  {note} A mean is that of all, from its metrics.")
    if failed := next((entry for entry in run.entries() if entry.failure), None):
        terminal.say(f"  first failure: {failed.failure}: {preview(failed.read())['reply']}".replace("\n", " "))
    state = run.state()
    for problem in state["problems"] + [f"{run.path}: a last line is not whole yet"] * state["unfinished_line"]:
        terminal.note(f"warning: {problem}", "yellow")
