"""Where servers are, and the token that opens them."""

import contextlib
import ipaddress
import os
import secrets
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field

from ng_core.config.settings import LOOPBACK, HeadAccess, LaunchSettings
from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError

HEAD = "head_server"
# Connections that may wait on a listening socket.
BACKLOG = 16384
# Calls wait this much longer under Ray, which with its default health checks has given up a silent node by then.
RAY_DETECTION_SECONDS = 90
_LOOPBACK_OF = {"0.0.0.0": LOOPBACK, "::": "::1"}
Status = Literal["starting", "ready", "restarting", "unreachable"]


class ServerInstance(BaseModel):
    """One replica of a server, as `/server_instances` lists it."""

    model_config = ConfigDict(defer_build=True)

    process_name: str
    server_type: str
    name: str
    replica: int = 0
    url: str | None = None
    # Where other machines find it, if `url` is this machine's own way there.
    public_url: str | None = None
    pid: int | None = None
    status: Status = "starting"
    restarts: int = 0
    # It runs elsewhere (`url`), so it is not trusted with the mesh token.
    external: bool = False
    # Seconds that a call to it may take. Our own servers enforce their own deadlines.
    timeout: float | None = None
    references: list[str] = Field(default_factory=list)
    datasets: list[Json] = Field(default_factory=list)
    fingerprint: Fingerprint = Field(default_factory=Fingerprint)
    # Of an agent: whether it serves `/run`, and for a multi_task_agent the agent that it is told each source goes to.
    scores: bool = True
    data_sources: dict[str, str] | None = None


class Directory(BaseModel):
    """All that a client needs to call servers by their keys."""

    model_config = ConfigDict(defer_build=True)

    instances: list[ServerInstance] = Field(default_factory=list)
    # Set where addresses can change.
    head_url: str | None = None
    token: str | None = None
    # Otherwise nothing is sent to a port of this machine that another user holds, unless the server is external.
    trusts_other_users: bool = False
    external_tokens: dict[str, str] = Field(default_factory=dict)
    unreachable_timeout: float
    max_body_bytes: int


def directory(settings: LaunchSettings, **known: Any) -> Directory:
    return Directory(unreachable_timeout=settings.unreachable_timeout, max_body_bytes=settings.max_body_bytes, **known)


def reached_from(key: str, instances: Iterable[ServerInstance]) -> list[str]:
    """A server and all that it refers to, directly or not."""
    references = {instance.process_name: instance.references for instance in instances}
    reached = [key]
    for name in reached:
        reached += [target for target in dict.fromkeys(references[name]) if target not in reached]
    return reached


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def with_host(url: str, host: str | None) -> str:
    """Make a URL with a wildcard address callable: put `host` in its place, else loopback."""
    parts = urlsplit(url)
    if parts.hostname not in _LOOPBACK_OF or not parts.port:
        return url
    return http_url(host or _LOOPBACK_OF[parts.hostname], parts.port)


def route_to(host: str) -> tuple[str, str]:
    """This machine's address on the way to a host, and that host's. It may wait for DNS, or raise OSError."""
    family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # Picks a route, and sends nothing.
        return probe.getsockname()[0], str(address[0])


def head_url(settings: LaunchSettings) -> str:
    head = settings.head_server
    return head.url or with_host(http_url(head.host or settings.default_host, head.port), None)


def token_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "rollmesh" / "mesh_token"


def given_token(settings: HeadAccess) -> str | None:
    return (settings.mesh_token and settings.mesh_token.get_secret_value()) or os.environ.get("NG_MESH_TOKEN")


def names_shared_mesh(settings: HeadAccess) -> bool:
    """Whether the user gave both an address and the token for it, as one does to join a colleague's mesh."""
    return bool(settings.head_server.url and given_token(settings))


def mesh_token(settings: HeadAccess, *, create: bool = False) -> str | None:
    """The configured token, else the user's saved one, which `create` makes if there is none."""
    if token := given_token(settings):
        return token
    file = token_file()
    try:
        if create and not file.exists():
            _write_once(file, secrets.token_urlsafe(32))
        token = file.read_text().strip()
    except OSError as error:
        if create:
            raise UsageError(f"can't keep a mesh token in {file}: {error.strerror}; set NG_MESH_TOKEN") from None
    if create and not token:
        raise UsageError(f"{file} is empty; delete it or set NG_MESH_TOKEN")
    return token or None


def _write_once(file: Path, text: str) -> None:
    """Of several servers that start at once, one wins, and none reads half a token."""
    file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    draft = file.with_name(f"draft.{secrets.token_hex(8)}")
    draft.touch(mode=0o600)
    draft.write_text(text + "\n")
    with contextlib.suppress(FileExistsError):
        os.link(draft, file)
    draft.unlink()
