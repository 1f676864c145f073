"""Which of an installed NeMo Gym's configs run here, as far as that can be told without starting them."""

from dataclasses import dataclass

from ng_core.config.layers import Layers
from ng_core.config.load import load_config
from ng_core.config.nemo_gym.package import SETTING, Package, find_package
from ng_core.config.overrides import Override
from ng_core.config.schema import AgentRef, ModelRef
from ng_core.config.settings import LoadSettings
from ng_core.config.tree import leaves
from resources_servers.nemo_gym.config import NemoGymConfig
from resources_servers.nemo_gym.requirements import missing_requirements


@dataclass(frozen=True)
class Entry:
    server: str
    # As `config_paths` takes it.
    path: str
    # The keys of the model servers that it refers to or defines.
    models: tuple[str, ...]
    agents: tuple[str, ...] = ()
    is_sandboxed: bool = False
    # Why it is refused.
    obstacle: str | None = None
    # What it lists and the interpreter lacks, as pip takes it.
    missing: tuple[str, ...] = ()


def runnable_configs(python: str) -> list[Entry]:
    """The configs that run with this interpreter, once each of their `models` is defined."""
    package = find_package(python)
    entries = (entry for server in servers_of(package) for entry in configs_of(package, server))
    return [entry for entry in entries if not (entry.obstacle or entry.missing)]


def servers_of(package: Package) -> list[str]:
    return sorted(app.parent.name for app in package.root.glob("resources_servers/*/app.py"))


def configs_of(package: Package, server: str) -> list[Entry]:
    """The one that has the server's name comes first."""
    files = package.server_folder(server).glob("configs/*.yaml")
    in_order = sorted(files, key=lambda file: (file.stem != server, file.name))
    return [_examine(package, server, str(file.relative_to(package.root))) for file in in_order]


def _examine(package: Package, server: str, path: str) -> Entry:
    files = Override(("config_paths",), [str(package.root / path)])
    models = _model_keys(package, files)
    stand_ins = [Override((key,), {ModelRef.kind: {"mock_model": {}}}) for key in models]
    config = load_config([files, Override((SETTING,), str(package.python)), *stand_ins])
    theirs = [spec.config for spec in config.servers.values() if isinstance(spec.config, NemoGymConfig)]
    agents = tuple(key for key, spec in config.servers.items() if spec.kind == AgentRef.kind)
    # An unset variable or a bad field is the lesser news.
    obstacles = sorted((problem.message for problem in config.errors), key=lambda message: "NeMo Gym" not in message)
    is_refused = any(message.startswith("Rollmesh does not") for message in obstacles)
    if not ((agents and theirs) or is_refused):
        obstacles.insert(0, "its config has no agent that plays it")
    missing = {line for each in theirs for line in missing_requirements(package, each.nemo_gym_server)}
    is_sandboxed = any(each.is_sandboxed for each in theirs)
    return Entry(server, path, models, agents, is_sandboxed, next(iter(obstacles), None), tuple(sorted(missing)))


def _model_keys(package: Package, files: Override) -> tuple[str, ...]:
    limits = LoadSettings()
    tree = Layers(limits.max_config_bytes, limits.max_nesting, package.find).stack([files]).plain()
    values = dict(leaves(tree))
    defined = {str(path[0]) for path in values if path[1:2] == (ModelRef.kind,)}
    references = (path[:-1] for path, value in values.items() if path[-1] == "type" and value == ModelRef.kind)
    named = {str(values.get((*path, "name"), "???")) for path in references}
    return tuple(sorted((defined | named) - {"???"}))
