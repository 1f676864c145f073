"""What `ng_view` serves: the page, and the JSON that the page asks for."""

import asyncio
import contextlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import fastapi
from fastapi.responses import FileResponse
from starlette.routing import BaseRoute

from ng_cli.viewer import queries
from ng_cli.viewer.comparison import CompareQuery, compare
from ng_cli.viewer.index import Entry
from ng_cli.viewer.open_runs import OpenRuns
from ng_cli.viewer.overview import closing_figures, config_as_yaml, differences
from ng_cli.viewer.pages import file_headers, page_routes
from ng_cli.viewer.queries import Group, Query
from ng_cli.viewer.records import as_lists
from ng_cli.viewer.replies import (
    ComparisonTable,
    MeshState,
    Overview,
    ReviewSummary,
    RolloutFacts,
    RolloutTable,
    RunState,
    SavedRecord,
    TaskSamples,
    TaskTable,
    WholeRollout,
)
from ng_cli.viewer.reviews import KINDS, describe_review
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
_WAIT_SECONDS = 0.05
_VIDEO_TYPES = {".mp4": "video/mp4", ".webm": "video/webm", ".gif": "image/gif"}
TableQuery = Annotated[Query, fastapi.Query()]
# For each metric, a list of its steps and one of its values.
Curves = dict[str, list[list[float]]]


class Viewer(Server):
    """Routes name a run by its key: "a" for the first, "b" for the second, and "a/NAME" for a review of the first."""

    def __init__(self, context: Context, runs: OpenRuns, tokenizer: str | None) -> None:
        super().__init__(ServerConfig(), context)
        self._runs = runs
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
            Route("GET", "/api/overview", self.overview, response_model=Overview),
            Route("GET", "/api/reviews", self.reviews, response_model=list[ReviewSummary]),
            Route("GET", "/api/record", self.record, response_model=SavedRecord),
            Route(
                "GET", "/api/video", self.video, response_class=FileResponse, other_replies=(*_VIDEO_TYPES.values(),)
            ),
        ]

    # A saved row may hold any text as a key or a value, so replies that show one go as they are.
    async def runs(self) -> JsonReply:
        """How far each run has been read."""
        return JsonReply(_finite(self._runs.states()))

    async def rollouts(self, query: TableQuery) -> JsonReply:
        """A page of the rollouts that fit the query, and figures on all of those."""
        run = await self._run(query.run)
        fields = {name for file in run.files.values() for name in file.fields}
        table, rows = queries.rollouts(await _search(run, query.q), query, fields, run.curves())
        return JsonReply(table | {"rows": [_facts(entry) | preview(entry.read()) for entry in rows]})

    async def rollout(self, id: str, run: str = "a") -> JsonReply:
        """One rollout, with the text of its tokens."""
        entry = await self._entry(run, id)
        row = self._row(entry)
        folder = self._runs.run(run).folder
        await asyncio.to_thread(add_texts, row, folder, self._tokenizer)
        has_problem = "video" in row and not _video_file(row, folder)
        return JsonReply(_facts(entry) | {"row": row, "video_problem": _no_video(row) if has_problem else None})

    async def tasks(self, query: TableQuery) -> JsonReply:
        """A page of the tasks that have a rollout which fits the query."""
        run = await self._run(query.run)
        matching = queries.select(await _search(run, query.q), query)
        table, rows = queries.tasks(run.entries(), matching, query)
        note = queries.unsaved_note(run.entries(), run.curves())
        return JsonReply(table | {"rows": [_task(group) for group in rows], "note": note})

    async def task(self, group: str, run: str = "a") -> JsonReply:
        """The samples of one task."""
        entries = [entry for entry in (await self._run(run)).entries() if entry.group == group]
        shown = queries.in_order(entries)[:_SAMPLES_SHOWN]
        # Samples are compared by their conversations, and traces can be large.
        samples = [_facts(entry) | {"row": self._row(entry) | {"episode": None}} for entry in shown]
        return JsonReply({"total": len(entries), "samples": samples})

    async def compare(self, query: Annotated[CompareQuery, fastapi.Query()]) -> JsonReply:
        """The paired difference of two runs, and a page of the tasks that both have."""
        keys = [query.a, query.b or ("b" if len(list(self._runs)) > 1 else "a")]
        runs = (await self._run(keys[0]), await self._run(keys[1]))
        found = {id(entry) for run in runs for entry in await _search(run, query.q)} if query.q else None
        table, pairs = await compare(runs, found, query)
        rows = [
            {"a": _task(pair.left) | {"mean": pair.a}, "b": _task(pair.right) | {"mean": pair.b}, "change": pair.change}
            for pair in pairs
        ]
        return JsonReply(table | {"rows": rows, "keys": keys})

    async def curves(self) -> JsonReply:
        """Each run's training metrics."""
        return JsonReply([as_lists(opened.run.curves() if opened.run.training else {}) for opened in self._runs])

    async def overview(self) -> JsonReply:
        """Each run's closing figures, and the settings in which the runs differ."""
        runs = list(self._runs)
        return JsonReply({"runs": [closing_figures(opened.run) for opened in runs], "differences": differences(runs)})

    async def reviews(self) -> JsonReply:
        """What has been found in the runs' rollouts by scoring them again, or by a judge."""
        reviews = {key: review for opened in self._runs for key, review in opened.reviews().items()}
        return JsonReply([describe_review(key, one) for key, one in reviews.items() if one.record.get("kind") in KINDS])

    async def record(self, run: str = "a") -> JsonReply:
        """The config, the code and the packages that a run was made with."""
        chosen = await self._run(run)
        return JsonReply({"yaml": config_as_yaml(chosen), "provenance": _finite(chosen.provenance())})

    async def video(self, id: str, run: str = "a") -> FileResponse:
        """The video that a rollout names."""
        row = (await self._entry(run, id)).read()
        if not (path := _video_file(row, self._runs.run(run).folder)):
            raise _not_found(_no_video(row))
        return FileResponse(path, media_type=_VIDEO_TYPES[path.suffix], headers=file_headers())

    async def _run(self, key: str) -> Run:
        """A link may name a review that has not been found yet."""
        while "/" in key and not self._runs.run(key.partition("/")[0]).caught_up:
            await asyncio.sleep(_WAIT_SECONDS)
        return self._runs.run(key)

    async def _entry(self, key: str, id: str) -> Entry:
        """A link may name a rollout that has not been read yet."""
        run = await self._run(key)
        name, _, line = id.rpartition(":")
        while True:
            entries = (entry for path, file in run.files.items() if path.name == name for entry in file.entries)
            if entry := next((entry for entry in entries if str(entry.line) == line), None):
                return entry
            if run.caught_up:
                raise _not_found(f"there is no rollout on line {line} of {name}")
            await asyncio.sleep(_WAIT_SECONDS)

    def _row(self, entry: Entry) -> Json:
        row = entry.read()
        try:
            check_nesting(row, 2 * self.context.max_nesting)
        except ValueError as error:
            raise MeshError(ErrorType.TOO_DEEP, f"{entry.id} is {error}") from None
        readable: Json = _finite(row)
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


def _finite(value: object) -> Any:
    """A browser can't parse NaN or Infinity, so they go as text."""
    return json.loads(json.dumps(value), parse_constant=str)


def _video_file(row: Json, folder: Path) -> Path | None:
    """A row may come from anywhere, so it can name only a video, and only in the run's or the working folder."""
    roots = [folder.resolve(), Path.cwd()]
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        for path in ((root / str(row.get("video"))).resolve() for root in roots):
            is_video = path.suffix in _VIDEO_TYPES and path.is_file() and os.access(path, os.R_OK)
            if is_video and any(map(path.is_relative_to, roots)):
                return path
    return None


def _no_video(row: Json) -> str:
    return f"{row.get('video')} is no MP4, WebM or GIF file inside the run's folder or the working folder"


def _not_found(message: str) -> MeshError:
    return MeshError(ErrorType.NOT_FOUND, message)
