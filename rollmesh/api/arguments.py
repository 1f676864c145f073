"""From a call's arguments to a validated config. They are the strongest layer, as a command line is."""

import dataclasses
import logging
import os
import secrets
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, SecretStr

from ng_core.config.implementations import built_ins, forget_user_folder
from ng_core.config.load import MeshConfig, load_config
from ng_core.config.overrides import Override
from ng_core.config.pickled_class import GivenClass
from ng_core.config.settings import Settings
from ng_core.config.tree import Problem
from ng_core.environment import Environment
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError, dotted
from ng_core.protocol.responses import ResponsesParams
from ng_core.scrubbing import printable
from rollmesh.api.pickling import checked_environment, pack
from rollmesh.used_settings import Group, names_in, refusing_unused

logger = logging.getLogger(__name__)

# The keys of the servers that the arguments `environment` and `model` make.
ENVIRONMENT = "environment"
AGENT = "agent"
POLICY = "policy_model"
_MEANT = {
    "env": "environment=",
    "task": "tasks=[...]",
    "dataset": "tasks=",
    "output": "output_jsonl_fpath=",
    "config": 'overrides={"environment.FIELD": ...}, or config_paths=',
}

PathName = str | os.PathLike[str]
# A class, a built-in's name, or `file.py:Class`.
EnvironmentArgument = type[Environment[Any]] | PathName
# A Hugging Face name or a folder, or an implementation with its fields.
ModelArgument = PathName | Mapping[str, Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Arguments:
    """A call's arguments are layers of config, weakest first, and the classes that some of its servers run."""

    layers: tuple[Override, ...] = ()
    classes: Mapping[str, GivenClass] = dataclasses.field(default_factory=dict)
    has_environment: bool = False
    has_model: bool = False

    @classmethod
    def of_servers(cls, environment: EnvironmentArgument | None, model: ModelArgument | None) -> Self:
        blocks: Json = {}
        classes = {}
        if model is not None:
            blocks[POLICY] = {"responses_api_models": model_block(model)}
        if isinstance(environment, str | os.PathLike):
            blocks[ENVIRONMENT] = {"resources_servers": _named_environment_block(os.fspath(environment))}
        elif environment is not None:
            classes[ENVIRONMENT] = pack(checked_environment(environment))
            blocks[ENVIRONMENT] = {"resources_servers": {environment.__name__: {}}}
        if environment is not None:
            references = {"model_server": POLICY, "resources_server": ENVIRONMENT}
            blocks[AGENT] = {"responses_api_agents": {"simple_agent": references}}
        return cls((), classes, has_environment=environment is not None, has_model=model is not None).plus(blocks)

    def plus(self, *values: Mapping[str, Any] | None) -> Self:
        """Add stronger layers. A key may be dotted, as in `agent.max_steps`."""
        pairs = [pair for mapping in values for pair in (mapping or {}).items()]
        added = [Override(tuple(key.split(".")), _plain(value, key)) for key, value in pairs]
        return dataclasses.replace(self, layers=(*self.layers, *added))

    def choosing_its_agent(self) -> Self:
        """A config file may bring other agents than the one that plays the given environment."""
        return self.plus({"agent_name": AGENT}) if self.has_environment else self

    def load(
        self, function: str, reads: Iterable[Group], *, may_attach: bool = False, samples: bool = True
    ) -> MeshConfig:
        """Raise UsageError with every problem in the config."""
        try:
            config = load_config(self.layers, classes=self.classes, may_attach=may_attach, samples=samples)
        finally:
            forget_user_folder()
        if samples and self.has_environment and POLICY not in config.tree.members and not self._names_files():
            raise UsageError("an environment needs a model: pass model=, or config_paths= with a policy_model")
        config = refusing_unused(config, function, names_in(reads), may_attach=may_attach)
        if config.errors:
            raise UsageError("\n".join(_described(problem, config) for problem in config.errors))
        self.refuse_misfits(config, function)
        return config

    def refuse_misfits(self, config: MeshConfig, function: str) -> None:
        """Raise UsageError if the config, which is valid, has no place for the given model or class."""
        if self.has_model and not _has_use_for_policy(config, function):
            raise UsageError(f"model= sets the server '{POLICY}', which no agent uses; pass environment= or a config")
        if self.classes and config.settings.launcher != "local":
            raise UsageError("a class goes only to servers on this machine; save it, and pass environment='file.py'")

    def _names_files(self) -> bool:
        return any(layer.path == ("config_paths",) and layer.value for layer in self.layers)


def log_warnings(config: MeshConfig) -> None:
    for problem in config.problems:
        logger.warning("%s", _described(problem, config))


def new_folder(parent: Path, purpose: str) -> Path:
    """Name a folder that no earlier run has, for a call that names no output."""
    return parent.absolute() / f"{purpose}_{time.strftime('%Y%m%d_%H%M%S')}_{secrets.token_hex(3)}"


def _has_use_for_policy(config: MeshConfig, function: str) -> bool:
    """A model that is started alone is there for the caller's own requests."""
    is_started_alone = function == "start" and len(config.servers) == 1
    return is_started_alone or any(POLICY in spec.references for spec in config.servers.values())


def model_block(model: ModelArgument) -> Mapping[str, Any]:
    if isinstance(model, str) and model in built_ins("responses_api_models"):
        return {model: {}}
    if isinstance(model, str | os.PathLike):
        return {"transformers_model": {"model_name": os.path.expanduser(model)}}
    if not (isinstance(model, Mapping) and [isinstance(fields, Mapping) for fields in model.values()] == [True]):
        example = '{"openai_model": {"base_url": ..., "model": ..., "api_key": ...}}'
        raise UsageError(f"model must be a Hugging Face name, a folder, or an implementation's fields: {example}")
    return model


def _named_environment_block(name: str) -> Json:
    file = name.partition(":")[0]
    return {"custom": {"entrypoint": name}} if file.endswith(".py") else {name: {}}


def _plain(value: object, key: str) -> Any:
    """Return the value as a YAML file would have given it."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    if isinstance(value, BaseModel):
        return _plain(value.model_dump(exclude_unset=True), key)
    if isinstance(value, Mapping):
        return {str(name): _plain(member, f"{key}.{name}") for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(member, key) for member in value]
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
        return _plain(value.tolist(), key)
    raise UsageError(
        f"{key}: a config holds text, numbers, lists and dicts, but no {type(value).__name__}{_hint_for(key)}"
    )


def _described(problem: Problem, config: MeshConfig) -> str:
    place = str(problem.origin) if problem.origin.file else ""
    parts = filter(None, [place, dotted(problem.path), problem.message])
    return printable(config.scrub(": ".join(parts))) + _hint_for(dotted(problem.path))


def _hint_for(keyword: str) -> str:
    """Any unknown keyword is taken for a setting, also one that was meant for something else."""
    if keyword in _MEANT:
        return f". Here, write {_MEANT[keyword]}"
    if keyword in ResponsesParams.model_fields and keyword not in Settings.model_fields:
        return f'. For sampling, write responses_create_params={{"{keyword}": ...}}'
    return ""
