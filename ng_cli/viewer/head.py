"""The head server that the commands start: it also serves the page of the live mesh."""

from functools import cached_property
from typing import TYPE_CHECKING

from ng_cli.viewer.pages import page_routes, static_template
from ng_core.jsontext import Json
from ng_core.server.base import Call, Route
from rollmesh.launch.head import Head

if TYPE_CHECKING:
    from ng_cli.viewer.watch import Watch


class HeadWithViewer(Head):
    def routes(self) -> list[Route]:
        state = Route("GET", "/mesh_state", self.show_state, summary="Each server's load, and the bottleneck")
        return [*super().routes(), state, *page_routes("mesh.html", "The live mesh, as a page")]

    def template_of(self, path: str) -> tuple[str, dict[str, str]]:
        template, values = static_template(path)
        return (template, values) if template else super().template_of(path)

    async def show_state(self, call: Call) -> Json:
        return await self._watch.look(self._current())

    @cached_property
    def _watch(self) -> "Watch":
        from ng_cli.viewer.watch import Watch

        return Watch(self._mesh)
