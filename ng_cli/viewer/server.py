"""What `ng_view` serves: the page, and the JSON that the page asks for."""

import asyncio
import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ng_cli.viewer import queries
from ng_cli.viewer.index import Entry
from ng_cli.viewer.pages import MEDIA_TYPES, page_routes, send_file, static_template
from ng_cli.viewer.queries import Group, Query
from ng_cli.viewer.run import Run
from ng_cli.viewer.tokens import add_texts
from ng_core.config.schema import ServerConfig
from ng_core.jsontext import Json, check_nesting
from ng_core.protocol.errors import MeshError
from ng_core.protocol.wire import check
from ng_core.server.base import Call, Context, Route, Server
from rollmesh.results.rows import preview

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

_SAMPLES_SHOWN = 64


class Viewer(Server):
    def __init__(self, context: Context, runs: list[Run], tokenizer: str | None) -> None:
        super().__init__(ServerConfig(), context)
        self._runs, self._tokenizer = dict(zip("ab", runs, strict=False)), tokenizer

    def routes(self) -> list[Route]:
        handlers = [self.runs, self.rollouts, self.rollout, self.tasks, self.task, self.compare]
        handlers += [self.curves, self.saved_config, self.video]
        own = [Route("GET", f"/api/{handler.__name__}", handler) for handler in handlers]
        return page_routes("runs.html", "The viewer") + own

    def template_of(self, path: str) -> tuple[str, dict[str, str]]:
        return static_template(path)

    async def runs(self, call: Call) -> Any:
        return [run.state() for run in self._runs.values()]

    async def rollouts(self, call: Call) -> Any:
        query = check(Query, call.query)
        table, rows = queries.rollouts(await _search(self._run(call), query.q), query)
        return table | {"rows": [_facts(entry) | preview(entry.read()) for entry in rows]}

    async def rollout(self, call: Call) -> Any:
        entry = self._entry(call)
        row = self._row(entry)
        await asyncio.to_thread(add_texts, row, self._run(call).folder, self._tokenizer)
        return _facts(entry) | {"row": row}

    async def tasks(self, call: Call) -> Any:
        run, query = self._run(call), check(Query, call.query)
        matching = queries.select(await _search(run, query.q), query)
        table, rows = queries.tasks(run.entries(), matching, query)
        return table | {"rows": [_task(group) for group in rows]}

    async def task(self, call: Call) -> Any:
        group = [entry for entry in self._run(call).entries() if entry.group == call.query.get("group")]
        shown = queries.in_order(group)[:_SAMPLES_SHOWN]
        # Samples are compared by their conversations, and traces can be large.
        samples = [_facts(entry) | {"row": self._row(entry) | {"episode": None}} for entry in shown]
        return {"total": len(group), "samples": samples}

    async def compare(self, call: Call) -> Any:
        a, b, query = self._runs["a"], self._run(call, "b"), check(Query, call.query)
        found = {id(entry) for run in (a, b) for entry in await _search(run, query.q)} if query.q else None
        table, rows = queries.compare(a.entries(), b.entries(), found, query)
        return table | {"rows": [{"a": _task(p.left), "b": _task(p.right), "change": p.change} for p in rows]}

    async def curves(self, call: Call) -> Any:
        return [run.curves() for run in self._runs.values()]

    async def saved_config(self, call: Call) -> Any:
        return {"yaml": self._run(call).config()}

    async def video(self, call: Call) -> Any:
        """A row may come from anywhere, so it can name only a video, and only in the run's or the working folder."""
        name, roots = str(self._entry(call).read().get("video")), [self._run(call).folder.resolve(), Path.cwd()]
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            for path in ((root / name).resolve() for root in roots):
                if path.suffix in MEDIA_TYPES and path.is_file() and any(map(path.is_relative_to, roots)):
                    return await send_file(call, path)
        raise _not_found(f"{name} is no MP4, WebM or GIF file inside the run's folder or the working folder")

    def _run(self, call: Call, name: str | None = None) -> Run:
        if (run := self._runs.get(name or call.query.get("run", "a"))) is None:
            raise _not_found("there is no such run; give ng_view two paths to compare them")
        return run

    def _entry(self, call: Call) -> Entry:
        name, _, line = call.query.get("id", "").rpartition(":")
        entries = (entry for path, file in self._run(call).files.items() if path.name == name for entry in file.entries)
        if (entry := next((entry for entry in entries if str(entry.line) == line), None)) is None:
            raise _not_found(f"there is no rollout on line {line} of {name}")
        return entry

    def _row(self, entry: Entry) -> Json:
        row = entry.read()
        try:
            check_nesting(row, 2 * self.context.max_nesting)
        except ValueError as error:
            raise MeshError("too_deep", f"{entry.id} is {error}", status=422) from None
        # A browser can't parse NaN or Infinity, so they go as text.
        readable: Json = json.loads(json.dumps(row), parse_constant=str)
        return readable


class MeshRelay(Server):
    """The head server's page on loopback, for a mesh that wants a token. The token stays in this process."""

    def __init__(self, context: Context, mesh: "Mesh") -> None:
        super().__init__(ServerConfig(), context)
        self._mesh = mesh

    def routes(self) -> list[Route]:
        relay = Route("GET", "/mesh_state", lambda _: self._mesh.call_head("/mesh_state"))
        return [*page_routes("mesh.html", "The live mesh"), relay]

    def template_of(self, path: str) -> tuple[str, dict[str, str]]:
        return static_template(path)


async def _search(run: Run, text: str) -> list[Entry]:
    if not text:
        return run.entries()
    found = {file: await file.lines_with(text) for file in list(run.files.values())}
    return [entry for entry in run.entries() if entry.line in found.get(entry.file, ())]


def _facts(entry: Entry) -> Json:
    names = (*queries.FACETS, *queries.COLUMNS, "id", "group", "sample")
    return {name: getattr(entry, name) for name in names}


def _task(group: Group) -> Json:
    """Failures, which have no prompt, come last in a group."""
    return queries.describe(group) | {"prompt": preview(group[0].read())["prompt"]}


def _not_found(message: str) -> MeshError:
    return MeshError("not_found", message, status=404)
