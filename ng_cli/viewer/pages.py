"""The static files of both pages, sent under a policy that lets nothing but those files run."""

import base64
import hashlib
import importlib.util
import re
from functools import cache
from pathlib import Path
from typing import Any

from fastapi import Response
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.staticfiles import StaticFiles
from starlette.routing import BaseRoute, Mount

from ng_core.server.routes import Route

_FOLDER = Path(__file__).with_name("static")
_PLOTLY_STYLE = re.compile(rb'createElement\("style"\);[^`]{0,200}\.textContent=`([^`]*)`')


def file_headers(styles: str = "") -> dict[str, str]:
    """Return the headers of a static file. `styles` has the hashes of the inline styles that it may add."""
    policy = (
        "default-src 'none'; script-src 'self'; connect-src 'self'; img-src 'self' data: blob:; media-src blob:; "
        f"style-src 'self'{styles}; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return {
        "content-security-policy": policy,
        "x-content-type-options": "nosniff",
        "cross-origin-resource-policy": "same-origin",
        "cache-control": "no-cache",
    }


@cache
def _plotly_styles() -> str:
    """Plotly adds an empty style element, which it fills rule by rule, and others whose text depends on its version."""
    styles = [b""]
    if (plotly := importlib.util.find_spec("plotly")) and plotly.origin:
        script = Path(plotly.origin).parent / "package_data" / "plotly.min.js"
        if script.is_file():
            styles += _PLOTLY_STYLE.findall(script.read_bytes())
    return "".join(f" 'sha256-{base64.b64encode(hashlib.sha256(style).digest()).decode()}'" for style in styles)


class _PageFiles(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers.update(file_headers())
        return response


def page_routes(page: str, summary: str) -> list[BaseRoute]:
    async def show_page() -> FileResponse:
        return FileResponse(_FOLDER / page, headers=file_headers(_plotly_styles()))

    files = _PageFiles(directory=_FOLDER, packages=[("plotly", "package_data")])
    return [Route("GET", "/", show_page, summary=summary, response_class=HTMLResponse), Mount("/static", files)]
