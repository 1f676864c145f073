"""The environments that are installed here, each with the command that evaluates it."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from ng_core.config.implementations import ServerCode, built_ins, load_class, missing_extras
from ng_core.config.kinds import FOLDERS, Kind
from ng_core.config.load import MeshConfig, load_config
from ng_core.config.nemo_gym.package import find_package
from ng_core.config.paths import PACKAGE_ROOT
from ng_core.config.schema import ServerConfig
from resources_servers.nemo_gym.catalogue import runnable_configs

_POLICY = "configs/base/models/policy.yaml"
_POLICY_KEY = "policy_model"
_OWN = "rollmesh"
_NEMO_GYM = "nemo_gym"
_KINDS: tuple[Kind, ...] = ("resources_servers", "responses_api_agents")


@dataclass(frozen=True)
class Listed:
    catalogue: str
    name: str
    # One of these two is set.
    command: str = ""
    obstacle: str = ""


def installed_environments(nemo_gym_python: str | None) -> Iterator[Listed]:
    """No server is started, so one may still turn out to lack something, such as Docker."""
    for kind in _KINDS:
        for name in built_ins(kind):
            if (PACKAGE_ROOT / (path := f"{FOLDERS[kind]}/{name}/configs/{name}.yaml")).is_file():
                # With that setting, a relative path that NeMo Gym has too would mean its file.
                is_shadowed = nemo_gym_python and (find_package(nemo_gym_python).root / path).exists()
                yield from _of_shipped_config(kind, name, str(PACKAGE_ROOT / path) if is_shadowed else path)
    if nemo_gym_python:
        yield from _of_nemo_gym(nemo_gym_python)
    else:
        yield Listed(_NEMO_GYM, "", obstacle="name its interpreter with +nemo_gym_python=PATH")


def _of_shipped_config(kind: Kind, name: str, path: str) -> Iterator[Listed]:
    config_type = load_class(ServerCode(kind, name)).config_type()
    is_catalogue = config_type.choices.__func__ is not ServerConfig.choices.__func__  # type: ignore[attr-defined]
    arguments = [f"+config_paths=[{_POLICY},{path}]"]
    config = load_config(arguments)
    if not any(spec.kind == "responses_api_agents" for spec in config.servers.values()):
        return  # It serves other environments, as the sandbox does.
    if not is_catalogue:
        yield _checked(_OWN, name, arguments, config)
        return
    [key] = (spec.key for spec in config.servers.values() if spec.implementation == name)
    # The shipped config may not be valid until a choice is made.
    if missing := missing_extras(config_type.model_construct(), name):
        yield Listed(name, "", obstacle=missing[0])
        return
    choices = [(field, value) for field, values in config_type.choices().items() for value in values]
    if not choices:
        yield Listed(name, "", obstacle="none of its environments is installed")
    for field, value in choices:
        chosen = [*arguments, f"+{key}.{field}={value}"]
        yield _checked(name, value, chosen, load_config(chosen))


def _checked(catalogue: str, name: str, arguments: list[str], config: MeshConfig) -> Listed:
    obstacles = [problem.message for problem in config.errors]
    obstacles += [
        missing for key, spec in config.servers.items() if key != _POLICY_KEY for missing in spec.missing_extras
    ]
    return Listed(catalogue, name, obstacle=obstacles[0]) if obstacles else Listed(catalogue, name, _command(arguments))


def _of_nemo_gym(python: str) -> Iterator[Listed]:
    for entry in runnable_configs(python):
        stem = entry.path.rpartition("/")[2].removesuffix(".yaml")
        name = entry.server if stem == entry.server else f"{entry.server}/{stem}"
        if others := [key for key in entry.models if key != _POLICY_KEY]:
            yield Listed(_NEMO_GYM, name, obstacle=f"define the model {' and '.join(others)}, and list {entry.path}")
            continue
        arguments = [f"+nemo_gym_python={python}", f"+config_paths=[{entry.path},{_POLICY}]"]
        if len(entry.agents) > 1:
            arguments.append(f"+agent_name={entry.agents[0]}")
        yield Listed(_NEMO_GYM, name, _command(arguments))


def _command(arguments: list[str]) -> str:
    return shlex.join(["ng_collect_rollouts", *arguments])
