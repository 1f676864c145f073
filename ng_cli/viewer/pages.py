"""The static files of both pages, sent under a policy that lets nothing but those files run."""

import importlib.util
import re
from pathlib import Path

from ng_core.protocol.errors import MeshError
from ng_core.server.base import Call, Route

_FOLDER = Path(__file__).with_name("static")
_STATIC = re.compile(r"/static/(\w[\w.]*\.(?:js|css|svg))")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
MEDIA_TYPES = {".mp4": "video/mp4", ".webm": "video/webm", ".gif": "image/gif"}
# The hash is the empty string's: Plotly adds an empty style element, and fills it through the CSS object model.
# Its styles for maps are refused, and not missed.
_POLICY = (
    b"default-src 'none'; script-src 'self'; connect-src 'self'; img-src 'self' data: blob:; media-src blob:; "
    b"style-src 'self' 'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def page_routes(page: str, summary: str) -> list[Route]:
    async def send_page(call: Call) -> None:
        await send_file(call, _FOLDER / page)

    static = Route("GET", "/static/{name}", _send_static, summary="The page's scripts and styles")
    return [Route("GET", "/", send_page, summary=summary), static]


def static_template(path: str) -> tuple[str, dict[str, str]]:
    match = _STATIC.fullmatch(path)
    return ("/static/{name}", {"name": match[1]}) if match else ("", {})


async def send_file(call: Call, path: Path) -> None:
    try:
        body = path.read_bytes()
    except OSError as error:
        raise MeshError("not_found", f"can't read {path.name}: {error.strerror}", status=404) from None
    headers = [
        (b"content-type", (MEDIA_TYPES.get(path.suffix) or f"{_TYPES[path.suffix]}; charset=utf-8").encode()),
        (b"content-length", b"%d" % len(body)),
        (b"content-security-policy", _POLICY),
        (b"x-content-type-options", b"nosniff"),
        (b"cross-origin-resource-policy", b"same-origin"),
        (b"cache-control", b"max-age=86400" if path.name == "plotly.min.js" else b"no-cache"),
    ]
    call.streaming = True
    await call.send({"type": "http.response.start", "status": 200, "headers": headers})
    await call.send({"type": "http.response.body", "body": body, "more_body": True})


async def _send_static(call: Call) -> None:
    name, folder = call.path["name"], _FOLDER
    if name == "plotly.min.js" and (plotly := importlib.util.find_spec("plotly")) and plotly.origin:
        folder = Path(plotly.origin).with_name("package_data")
    await send_file(call, folder / name)
