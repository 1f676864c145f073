"""Who may call a server."""

import hmac
from functools import lru_cache
from urllib.parse import urlsplit

from ng_core.client.addresses import is_loopback
from ng_core.protocol.errors import MeshError


def check_caller(headers: dict[str, str], token: str | None, *, needs_token: bool) -> None:
    """A server that others can reach has a token. One on loopback must only keep web pages out."""
    if token:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        accepted = scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), token.encode())
        if needs_token and not accepted:
            message = (
                "the mesh token is missing or wrong. Send it as 'Authorization: Bearer <token>'; the ng_* commands "
                "read NG_MESH_TOKEN or mesh_token. A generated one is in ~/.config/rollmesh/mesh_token on the server"
            )
            raise MeshError("unauthorized", message, status=401)
    elif not _is_local("//" + headers.get("host", "localhost")):
        raise MeshError("forbidden", "this server is on loopback and refuses a foreign Host", status=403)
    elif "origin" in headers and not _is_local(headers["origin"]):
        raise MeshError("forbidden", "this server is on loopback and refuses a foreign Origin", status=403)


@lru_cache(maxsize=64)
def _is_local(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False
