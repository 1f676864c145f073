"""What a sandbox keeps of a project in Compose's canonical form, and what it refuses."""

from collections.abc import Set
from dataclasses import dataclass
from ipaddress import ip_network
from pathlib import Path

from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError
from resources_servers.hosting.sandbox_wire import NOT_MOUNTED, Spec
from resources_servers.sandbox.config import SandboxConfig
from resources_servers.sandbox.images import inside, invalid

# The one network of a sandbox that leads outside.
OPEN_NETWORK = "rollmesh_open"
# The sandbox server decides these, or they would clash between rollouts.
_DROPPED = {"ports", "expose", "platform", "pull_policy", "labels", "label_file", "logging", "profiles", "attach"}
_DROPPED |= {"memswap_limit", "mem_reservation", "pids_limit", "deploy", "scale"}
# The container that shells open in has our own first process, and lives exactly as long as the sandbox.
_DROPPED_FROM_MAIN = {"restart", "init", "tty"}
_HARMLESS = {"image", "build", "container_name", "entrypoint", "command", "environment", "working_dir", "user"}
_HARMLESS |= {"hostname", "domainname", "networks", "links", "extra_hosts", "dns", "dns_search", "dns_opt"}
_HARMLESS |= {"volumes", "tmpfs", "secrets", "configs", "read_only", "shm_size", "cpus", "mem_limit", "cap_drop"}
_HARMLESS |= {"depends_on", "healthcheck", "restart", "init", "tty", "stdin_open", "stop_signal", "stop_grace_period"}
_BUILD_KEYS = {"context", "dockerfile", "dockerfile_inline", "args", "target"}
_DROPPED_FROM_BUILD = {"tags", "labels", "cache_from", "cache_to", "no_cache", "pull", "platforms", "network"}
_NETWORK_KEYS = {"name", "driver", "ipam", "internal", "external", "attachable", "labels"}


@dataclass(frozen=True)
class Project:
    services: dict[str, Json]
    # The service that shells open in.
    main: str
    networks: dict[str, Json]
    volumes: dict[str, Json]
    secrets: dict[str, Json]
    configs: dict[str, Json]
    needs_compose: bool


def checked(given: Json, spec: Spec, context: Path, config: SandboxConfig, needs_compose: bool) -> Project:
    _require_only(given, {"name", "services", "networks", "volumes", "secrets", "configs"}, "")
    services = given.get("services") or {}
    joined = (key for service in services.values() for key in service.get("networks") or ())
    if OPEN_NETWORK in (*joined, *given.get("networks", {})):
        raise invalid(f"the network name '{OPEN_NETWORK}' is the sandbox's own")
    main = next((name for name, service in services.items() if service.get("container_name") == spec.main), spec.main)
    if main not in services:
        raise invalid(f"its Compose file has no service '{main}'")
    project = Project(
        services={name: _service(service, name == main, context) for name, service in services.items()},
        main=main,
        networks={name: _network(network or {}, config) for name, network in given.get("networks", {}).items()},
        volumes={name: _volume(volume or {}) for name, volume in given.get("volumes", {}).items()},
        secrets={name: _file(secret, "secrets.") for name, secret in given.get("secrets", {}).items()},
        configs={name: _file(file, "configs.") for name, file in given.get("configs", {}).items()},
        needs_compose=needs_compose,
    )
    if not config.allow_privileged:
        _require_harmless(project, context)
    return project


def _service(given: Json, is_main: bool, context: Path) -> Json:
    dropped = _DROPPED | _DROPPED_FROM_MAIN if is_main else _DROPPED
    service = {key: value for key, value in _without_extensions(given).items() if key not in dropped}
    # A name without a value would be filled in from this machine.
    service["environment"] = _with_values(given.get("environment") or {})
    service["volumes"] = [volume for volume in given.get("volumes") or () if volume.get("source") != NOT_MOUNTED]
    if build := given.get("build"):
        _require_only(build, _BUILD_KEYS | _DROPPED_FROM_BUILD, "build.")
        folder = inside(context, build.get("context", ".")).relative_to(context)
        service["build"] = {key: value for key, value in build.items() if key in _BUILD_KEYS}
        service["build"] |= {"context": str(folder), "args": _with_values(build.get("args") or {})}

    deploy = given.get("deploy") or {}
    _require_only(deploy, {"resources", "replicas", "restart_policy", "mode", "labels"}, "deploy.")
    if deploy.get("replicas", given.get("scale", 1)) != 1:
        raise invalid("'replicas' or 'scale' in its Compose file must be 1")
    resources = deploy.get("resources") or {}
    _require_only(resources.get("reservations") or {}, {"cpus", "memory"}, "deploy.resources.reservations.")
    limits = resources.get("limits") or {}
    service["cpus"] = float(given.get("cpus") or limits.get("cpus") or 0)
    service["mem_limit"] = max(0, int(given.get("mem_limit") or limits.get("memory") or 0))
    if "restart_policy" in deploy and not is_main:
        policy = deploy["restart_policy"]
        restart = {"none": "no", "on-failure": f"on-failure:{policy.get('max_attempts', 0)}"}
        service["restart"] = restart.get(policy.get("condition"), "always")
    return service


def _network(given: Json, config: SandboxConfig) -> Json:
    """Each is made afresh for each sandbox, even one that the file calls external."""
    _require_only(given, _NETWORK_KEYS, "networks.")
    if given.get("driver", "bridge") != "bridge":
        raise invalid(f"the network driver '{given['driver']}' in its Compose file is not supported")
    ranges = (given.get("ipam") or {}).get("config") or []
    for each in ranges:
        try:
            subnet = ip_network(each.get("subnet", ""), strict=False)
        except ValueError as error:
            raise invalid(f"a subnet in its Compose file is wrong: {error}") from None
        if subnet.version != 4 or subnet.overlaps(ip_network(config.subnets)):
            raise invalid(f"its subnet {subnet} must be IPv4, and outside the sandbox's subnets ({config.subnets})")
    return {"internal": bool(given.get("internal")), "ranges": ranges}


def _volume(given: Json) -> Json:
    """Without its name, a volume belongs to one sandbox."""
    if given.get("external"):
        return given
    volume = {key: value for key, value in _without_extensions(given).items() if key not in ("name", "labels")}
    return {} if volume == {"driver": "local"} else volume


def _file(given: Json, where: str) -> Json:
    """A secret or a config. One with `environment` would be filled in from this machine."""
    _require_only(given, {"name", "file", "content"}, where)
    return {key: given[key] for key in ("file", "content") if key in given}


def _require_harmless(project: Project, context: Path) -> None:
    for name, service in project.services.items():
        keys = {key for key, value in service.items() if value} - _HARMLESS
        # Through another service's addresses, the agent would get that one's network.
        mode = service.get("network_mode", "")
        if mode == "none" or (mode.startswith("service:") and name != project.main):
            keys.discard("network_mode")
        if all(entry.partition(":")[0] in project.services.keys() - {"container"} for entry in _lenders(service)):
            keys.discard("volumes_from")
        if keys:
            raise _needs_privilege(min(keys))
        for volume in service["volumes"]:
            _require_own_mount(volume, project, context)
    for volume in project.volumes.values():
        if volume:
            raise _needs_privilege(f"volumes.{max(volume.keys() - {'name'})}")
    for file in (*project.secrets.values(), *project.configs.values()):
        if "file" in file:
            inside(context, file["file"])


def _require_own_mount(volume: Json, project: Project, context: Path) -> None:
    if volume["type"] == "bind":
        inside(context, volume["source"])
        if (volume.get("bind") or {}).get("propagation", "rprivate") != "rprivate":
            raise _needs_privilege("propagation")
    elif volume["type"] not in ("volume", "tmpfs"):
        raise _needs_privilege(f"type: {volume['type']}")
    elif volume.get("source") and volume["source"] not in project.volumes:
        raise invalid(f"its Compose file has no volume '{volume['source']}'")


def _lenders(service: Json) -> list[str]:
    return service.get("volumes_from") or []


def _require_only(section: Json, known: Set[str], where: str) -> None:
    if others := [key for key, value in _without_extensions(section).items() if value and key not in known]:
        raise invalid(f"'{where}{others[0]}' in its Compose file is not supported")


def _without_extensions(section: Json) -> Json:
    return {key: value for key, value in _with_values(section).items() if not key.startswith("x-")}


def _with_values(mapping: Json) -> Json:
    return {name: value for name, value in mapping.items() if value is not None}


def _needs_privilege(key: str) -> MeshError:
    return invalid(f"'{key}' in its Compose file needs the sandbox's allow_privileged")
