"""Who may call a server: its owner, whoever has the mesh token, and on a few routes an editor."""

import base64
import hmac
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from urllib.parse import urlsplit

from ng_core.client.addresses import is_loopback
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.scrubbing import OWN_KEY_PREFIX

_NO_TOKEN = (
    "the mesh token is missing or wrong. Send it as 'Authorization: Bearer <token>'; the ng_* commands "
    "read NG_MESH_TOKEN or mesh_token. A generated one is in ~/.config/rollmesh/mesh_token on the server"
)


class Audience(Enum):
    """Who may call a route."""

    # The server's owner, and whoever has the mesh token.
    MESH = auto()
    # They, and whoever has the feedback token.
    EDITORS = auto()
    # It gives nothing away, or its path holds a signature that it checks.
    ANYONE = auto()


@dataclass(frozen=True)
class Access:
    """How one server is reached."""

    # Without one, nobody but the owner gets in.
    token: str | None
    # Other machines reach it, perhaps through a proxy of the owner's, so a connection's owner proves nothing.
    exposed: bool


class Guard:
    def __init__(self, access: Access) -> None:
        self._exposed = access.exposed
        self._token = access.token.encode() if access.token else None
        # It follows from the mesh token, so that all servers agree on it wherever they run.
        digest = self._token and hmac.digest(self._token, b"feedback", "sha256")
        self.feedback_token = OWN_KEY_PREFIX + digest.hex() if digest else None

    def check(self, headers: dict[str, str], audience: Audience, *, from_owner: bool) -> None:
        """Raise unless the call may go on. `from_owner` says that the server's own user made the connection."""
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        is_open = audience is Audience.ANYONE
        # Anthropic's clients send their key in a header of its own.
        key = credentials if scheme.lower() == "bearer" else headers.get("x-api-key")
        if key is not None:
            bearer = key.encode("latin-1")
            if self._is_mesh_token(bearer):
                return
            # Before the owner is let in, because an editor may come through the owner's tunnel.
            if self.feedback_token and hmac.compare_digest(bearer, self.feedback_token.encode()):
                if audience is not Audience.MESH:
                    return
                raise MeshError(ErrorType.FORBIDDEN, "the feedback token only samples and reports")
        if self._exposed and is_open:
            return
        has_password = scheme.lower() == "basic" and self._is_mesh_token(_password(credentials))
        if not (is_open or has_password or (from_owner and not self._exposed)):
            whose = "" if self._exposed else "this server can't see that the call is from its own user, and "
            raise MeshError(ErrorType.UNAUTHORIZED, whose + _NO_TOKEN)
        self._refuse_other_pages(headers)

    def _is_mesh_token(self, given: bytes) -> bool:
        return self._token is not None and hmac.compare_digest(given, self._token)

    def _refuse_other_pages(self, headers: dict[str, str]) -> None:
        """A browser is the owner's process and remembers a password, whichever page makes it call."""
        host = headers.get("host", "localhost").lower()
        if not (self._exposed or _is_local(host)):
            raise MeshError(ErrorType.FORBIDDEN, "this server is on loopback and refuses a foreign Host")
        if "origin" in headers and headers["origin"].lower() not in (f"http://{host}", f"https://{host}"):
            raise MeshError(ErrorType.FORBIDDEN, "this server refuses a foreign Origin")
        # A page names no origin when it loads an image, a script or a frame. A link that the user follows is fine.
        is_foreign = headers.get("sec-fetch-site") in ("same-site", "cross-site")
        if is_foreign and headers.get("sec-fetch-dest") != "document":
            raise MeshError(ErrorType.FORBIDDEN, "this server refuses what another page loads")


def _password(credentials: str) -> bytes:
    """A browser can send a token only as the password that it asks its user for."""
    try:
        return base64.b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""


@lru_cache(maxsize=64)
def _is_local(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
