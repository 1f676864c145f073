"""A task's Compose file, made safe to run many times at once."""

from pathlib import Path
from typing import Any

from ng_core.config.tree import map_leaves
from ng_core.jsontext import Json
from resources_servers.sandbox.images import as_mapping, inside, invalid

# What a single container can have without Compose.
PLAIN_KEYS = {"image", "entrypoint", "command", "environment", "working_dir", "user", "hostname", "stdin_open"}
# The sandbox server decides these, or they would clash between rollouts.
_DROPPED = {"build", "container_name", "ports", "expose", "platform", "tty", "restart", "pull_policy", "deploy"}
_DROPPED |= {"labels", "init", "logging", "cpus", "mem_limit", "memswap_limit", "pids_limit"}
_HARMLESS = PLAIN_KEYS | {"volumes", "networks", "depends_on", "healthcheck", "links", "tmpfs", "extra_hosts", "dns"}
_HARMLESS |= {"shm_size", "cap_drop", "read_only", "stop_signal", "stop_grace_period", "env_file"}


def cleaned(service: Json, allow_privileged: bool) -> Json:
    kept = {key: value for key, value in service.items() if key not in _DROPPED and value not in (None, [])}
    if not allow_privileged and (others := [key for key in kept.keys() - _HARMLESS if kept[key]]):
        raise invalid(f"'{min(others)}' in its Compose file needs the sandbox's allow_privileged")
    return kept | {"environment": as_mapping(kept.get("environment"))}


def memory_of(service: Json) -> Any:
    """In bytes, or as text such as `4G`. None if it names no limit."""
    limits = ((service.get("deploy") or {}).get("resources") or {}).get("limits") or {}
    return service.get("mem_limit") or limits.get("memory")


def compose_file(
    given: Json, services: dict[str, Json], networks: dict[str, str], labels: Json, folder: Path, allow_privileged: bool
) -> Json:
    """`networks` maps the file's names to networks that exist, and `folder` is this sandbox's copy of the files."""
    for service in services.values() if not allow_privileged else ():
        mounted, files = map(_host_path, service.get("volumes", ())), service.get("env_file", [])
        for path in [*filter(None, mounted), *([files] if isinstance(files, str) else files)]:
            inside(folder, Path(path).expanduser())
    file = {
        "services": {name: service | {"labels": labels} for name, service in services.items()},
        "networks": {name: {"external": True, "name": real} for name, real in networks.items()},
        "volumes": {name: {"labels": labels} for name in given.get("volumes") or ()},
    }
    # Compose must not fill in variables again, from this machine.
    return map_leaves(file, lambda _, value: value.replace("$", "$$") if isinstance(value, str) else value)  # type: ignore[no-any-return]


def _host_path(volume: Any) -> str | None:
    if isinstance(volume, dict):
        return volume.get("source") if volume.get("type") == "bind" else None
    source, is_mapped, _ = volume.partition(":")
    return source if is_mapped and source.startswith((".", "/", "~")) else None
