"""What `ng_view` serves: the page, and the JSON that the page asks for."""

import asyncio
import contextlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import fastapi
from fastapi.responses import FileResponse
from starlette.routing import BaseRoute

from ng_cli.viewer import queries
from ng_cli.viewer.index import Entry
from ng_cli.viewer.pages import file_headers, page_routes
from ng_cli.viewer.queries import Group, Query
from ng_cli.viewer.replies import (
    ComparisonTable,
    MeshState,
    RolloutFacts,
    RolloutTable,
    RunState,
    SavedConfig,
    TaskSamples,
    TaskTable,
    WholeRollout,
)
from ng_cli.viewer.run import Run
from ng_cli.viewer.tokens import add_texts
from ng_core.config.schema import ServerConfig
from ng_core.jsontext import Json, check_nesting
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.server.base import Context, Server
from ng_core.server.call import JsonReply
from ng_core.server.routes import Route
from rollmesh.results.rows import preview

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

_SAMPLES_SHOWN = 64
_VIDEO_TYPES = {".mp4": "video/mp4", ".webm": "video/webm", ".gif": "image/gif"}
TableQuery = Annotated[Query, fastapi.Query()]
# For each metric, a list of its steps and one of its values.
Curves = dict[str, list[list[float]]]


class Viewer(Server):
    """It shows one run, "a", and may compare it with a second, "b"."""

    def __init__(self, context: Context, runs: list[Run], tokenizer: str | None) -> None:
        super().__init__(ServerConfig(), context)
        self._runs = dict(zip("ab", runs, strict=False))
        self._tokenizer = tokenizer

    def routes(self) -> list[BaseRoute]:
        return [
            *page_routes("runs.html", "The viewer"),
            Route("GET", "/api/runs", self.runs, response_model=list[RunState]),
            Route("GET", "/api/rollouts", self.rollouts, response_model=RolloutTable),
            Route("GET", "/api/rollout", self.rollout, response_model=WholeRollout),
            Route("GET", "/api/tasks", self.tasks, response_model=TaskTable),
            Route("GET", "/api/task", self.task, response_model=TaskSamples),
            Route("GET", "/api/compare", self.compare, response_model=ComparisonTable),
            Route("GET", "/api/curves", self.curves, response_model=list[Curves]),
            Route("GET", "/api/saved_config", self.saved_config),
            Route(
                "GET", "/api/video", self.video, response_class=FileResponse, other_replies=(*_VIDEO_TYPES.values(),)
            ),
        ]

    # A saved row may hold any text as a key or a value, so replies that show one go as they are.
    async def runs(self) -> JsonReply:
        """How far each run has been read."""
        return JsonReply([run.state() for run in self._runs.values()])

    async def rollouts(self, query: TableQuery) -> JsonReply:
        """A page of the rollouts that fit the query, and figures on all of those."""
        table, rows = queries.rollouts(await _search(self._run(query.run), query.q), query)
        return JsonReply(table | {"rows": [_facts(entry) | preview(entry.read()) for entry in rows]})

    async def rollout(self, id: str, run: str = "a") -> JsonReply:
        """One rollout, with the text of its tokens."""
        entry = self._entry(run, id)
        row = self._row(entry)
        await asyncio.to_thread(add_texts, row, self._run(run).folder, self._tokenizer)
        return JsonReply(_facts(entry) | {"row": row})

    async def tasks(self, query: TableQuery) -> JsonReply:
        """A page of the tasks that have a rollout which fits the query."""
        run = self._run(query.run)
        matching = queries.select(await _search(run, query.q), query)
        table, rows = queries.tasks(run.entries(), matching, query)
        return JsonReply(table | {"rows": [_task(group) for group in rows]})

    async def task(self, group: str, run: str = "a") -> JsonReply:
        """The samples of one task."""
        entries = [entry for entry in self._run(run).entries() if entry.group == group]
        shown = queries.in_order(entries)[:_SAMPLES_SHOWN]
        # Samples are compared by their conversations, and traces can be large.
        samples = [_facts(entry) | {"row": self._row(entry) | {"episode": None}} for entry in shown]
        return JsonReply({"total": len(entries), "samples": samples})

    async def compare(self, query: TableQuery) -> JsonReply:
        """A page of the tasks that both runs have."""
        a = self._run("a")
        b = self._run("b")
        found = {id(entry) for run in (a, b) for entry in await _search(run, query.q)} if query.q else None
        table, pairs = queries.compare(a.entries(), b.entries(), found, query)
        rows = [{"a": _task(pair.left), "b": _task(pair.right), "change": pair.change} for pair in pairs]
        return JsonReply(table | {"rows": rows})

    async def curves(self) -> JsonReply:
        """Each run's training metrics."""
        return JsonReply([run.curves() for run in self._runs.values()])

    async def saved_config(self, run: str = "a") -> SavedConfig:
        """The config that a run was made with."""
        return SavedConfig(yaml=self._run(run).config())

    async def video(self, id: str, run: str = "a") -> FileResponse:
        """A row may come from anywhere, so it can name only a video, and only in the run's or the working folder."""
        name = str(self._entry(run, id).read().get("video"))
        roots = [self._run(run).folder.resolve(), Path.cwd()]
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            for path in ((root / name).resolve() for root in roots):
                is_video = path.suffix in _VIDEO_TYPES and path.is_file() and os.access(path, os.R_OK)
                if is_video and any(map(path.is_relative_to, roots)):
                    return FileResponse(path, media_type=_VIDEO_TYPES[path.suffix], headers=file_headers())
        raise _not_found(f"{name} is no MP4, WebM or GIF file inside the run's folder or the working folder")

    def _run(self, name: str) -> Run:
        if name not in self._runs:
            raise _not_found("there is no such run; give ng_view two paths to compare them")
        return self._runs[name]

    def _entry(self, run: str, id: str) -> Entry:
        name, _, line = id.rpartition(":")
        entries = (entry for path, file in self._run(run).files.items() if path.name == name for entry in file.entries)
        if (entry := next((entry for entry in entries if str(entry.line) == line), None)) is None:
            raise _not_found(f"there is no rollout on line {line} of {name}")
        return entry

    def _row(self, entry: Entry) -> Json:
        row = entry.read()
        try:
            check_nesting(row, 2 * self.context.max_nesting)
        except ValueError as error:
            raise MeshError(ErrorType.TOO_DEEP, f"{entry.id} is {error}") from None
        # A browser can't parse NaN or Infinity, so they go as text.
        readable: Json = json.loads(json.dumps(row), parse_constant=str)
        return readable


class MeshRelay(Server):
    """The head server's page on loopback, for a mesh that wants a token. The token stays in this process."""

    def __init__(self, context: Context, mesh: "Mesh") -> None:
        super().__init__(ServerConfig(), context)
        self._mesh = mesh

    def routes(self) -> list[BaseRoute]:
        return [*page_routes("mesh.html", "The live mesh"), Route("GET", "/mesh_state", self.show_state)]

    async def show_state(self) -> MeshState:
        """Each server's load, and the bottleneck."""
        return MeshState.model_validate(await self._mesh.call_head("/mesh_state"))


async def _search(run: Run, text: str) -> list[Entry]:
    if not text:
        return run.entries()
    found = {file: await file.lines_with(text) for file in list(run.files.values())}
    return [entry for entry in run.entries() if entry.line in found.get(entry.file, ())]


def _facts(entry: Entry) -> Json:
    return {name: getattr(entry, name) for name in RolloutFacts.model_fields}


def _task(group: Group) -> Json:
    """Failures, which have no prompt, come last in a group."""
    return queries.describe(group) | {"prompt": preview(group[0].read())["prompt"]}


def _not_found(message: str) -> MeshError:
    return MeshError(ErrorType.NOT_FOUND, message)
