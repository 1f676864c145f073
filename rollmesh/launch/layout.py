"""From a config to the list of server instances, and the sockets that they listen on."""

import errno
import socket
from urllib.parse import urlsplit

from ng_core.client.addresses import BACKLOG, http_url, is_loopback
from ng_core.client.directory import ServerInstance
from ng_core.config.capabilities import Capability
from ng_core.config.fingerprint import server_fingerprint
from ng_core.config.load import MeshConfig
from ng_core.config.schema import OpaqueConfig, ServerConfig
from ng_core.config.servers import ServerSpec
from ng_core.config.settings import Settings
from ng_core.protocol.errors import UsageError
from ng_core.socket_owners import owners_are_known


def instances_of(config: MeshConfig) -> list[ServerInstance]:
    """Every replica of every server, with its URL where the config fixes one."""
    instances = []
    for spec in config.servers.values():
        server = spec.valid
        described = ServerInstance(
            process_name=spec.key,
            server_type=spec.kind,
            name=spec.implementation,
            external=bool(server.url),
            timeout=server.timeout if server.url and isinstance(server, OpaqueConfig) else None,
            references=spec.references,
            datasets=spec.launch_fields().get("datasets", []),
            fingerprint=server_fingerprint(spec, config),
            scores=server.scores_rollouts(),
            data_sources=server.routing(),
            generates_tasks=_generates_tasks(spec),
            writes_prompts=bool(spec.hooks and spec.hooks.writes_prompts),
        )
        instances += replicas_of(described, config)
    return instances


def replicas_of(described: ServerInstance, config: MeshConfig) -> list[ServerInstance]:
    """Copy what is known of a server for each replica that this config gives it."""
    server = config.servers[described.process_name].valid
    placed = config.placement.servers.get(described.process_name) if config.placement else None
    host = host_of(server, config.settings)
    fixed = [http_url(host, server.port + index) if server.port else None for index in range(server.replicas)]
    replicas = []
    for replica, url in enumerate(server.url or server.public_url or fixed):
        gpus = len(placed.slots[replica].gpus) if placed else 0
        engines = placed.engines[replica] if placed and placed.engines else None
        own = {"replica": replica, "url": url, "gpus": gpus, "engines": engines, "status": "starting", "pid": None}
        replicas.append(described.model_copy(update=own))
    return replicas


def _generates_tasks(spec: ServerSpec) -> bool | None:
    if spec.hooks:
        return spec.hooks.generates_tasks
    return False if spec.valid.url else None


def label(instance: ServerInstance) -> str:
    return f"{instance.process_name}.{instance.replica}" if instance.replica else instance.process_name


def host_of(server: ServerConfig, settings: Settings) -> str:
    return server.host or settings.default_host


def is_exposed(host: str, public_urls: list[str]) -> bool:
    """Whether other machines can reach a server, directly or through a proxy."""
    return not all(map(is_loopback, [host, *(urlsplit(url).hostname or "" for url in public_urls)]))


def head_is_exposed(settings: Settings) -> bool:
    head = settings.head_server
    return is_exposed(head.host or settings.default_host, [head.url] if head.url else [])


def needs_token(config: MeshConfig) -> bool:
    """Whether the mesh has callers who can't get in as its owner."""
    own = [spec.valid for spec in config.servers.values() if not spec.valid.url]
    any_exposed = any(is_exposed(host_of(server, config.settings), server.public_url) for server in own)
    has_editors = any(Capability.SERVES_EDITORS in server.declared_capabilities() for server in own)
    return head_is_exposed(config.settings) or any_exposed or has_editors or not owners_are_known()


def bind(host: str, port: int, owner: str) -> socket.socket:
    """Listen at once: the port is then ours, and callers queue until a process accepts them."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, ValueError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            fix = f"stop what is using it, or pass +{owner}.port=0 for a free one"
            raise UsageError(f"{owner}: port {port} on {host} is already in use; {fix}") from None
        raise UsageError(f"{owner}: can't listen on {host}, port {port}: {error}") from None
