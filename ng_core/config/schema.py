"""The fields that every server has, and the types that implementations build their config from."""

import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, model_validator

from ng_core.config.kinds import KIND_NAMES
from ng_core.config.tree import KeyPath
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError, did_you_mean
from ng_core.protocol.wire import Kind

_LAUNCH_FIELDS = {"host", "port", "public_url", "replicas", "max_concurrent", "max_queued", "entrypoint", "python"}
_LAUNCH_FIELDS |= {"url", "token", "datasets"}


class DefinitionError(UsageError):
    """A mistake in an implementation's classes."""


class Operational:
    """Marks a field that can't change a rollout's result, so that a run may resume under another value."""


def _http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be a URL that starts with http:// or https://")
    return url.rstrip("/")


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


Url = Annotated[str, AfterValidator(_http_url)]
Urls = Annotated[list[Url], BeforeValidator(_listed)]
Host = Annotated[str, Field(min_length=1)]
Port = Annotated[int, Field(ge=0, le=65535), BeforeValidator(_not_bool)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_bool)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_bool)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_bool)]


class File(str):
    """A path that must exist. A file's contents stand for it in a fingerprint."""

    def parts(self) -> tuple[str, str]:
        """The path, and the name in it."""
        return str(self), ""


class Code(File):
    """A user's function or class, as `file.py:name`."""

    def parts(self) -> tuple[str, str]:
        file, _, name = self.rpartition(":")
        return file, name


def _code(value: str) -> Code:
    if ".py:" not in value:
        raise ValueError("must be written as file.py:name")
    return Code(value)


CodeName = Annotated[str, AfterValidator(_code)]
FileName = Annotated[str, Field(min_length=1), AfterValidator(lambda name: File(name))]


def name_or_code(built_ins: Collection[str]) -> AfterValidator:
    def check(value: str) -> str:
        if value not in built_ins and ".py:" not in value:
            raise ValueError(f"unknown name '{value}'{did_you_mean(value, built_ins)} (write your own as file.py:name)")
        return value if value in built_ins else Code(value)

    return AfterValidator(check)


class Section(BaseModel):
    """A block of config. An unknown field is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, protected_namespaces=())


class ServerRef(Section):
    """Points at another server by its top-level key: `{type, name}`, `{name}` or the bare key."""

    kind: ClassVar[Kind]
    name: str
    type: str

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"name": value}
        if not isinstance(value, dict):
            return value
        given = str(value.get("type") or cls.kind)
        if given not in KIND_NAMES:
            raise ValueError(f"unknown kind '{given}'{did_you_mean(given, KIND_NAMES)}")
        if KIND_NAMES[given] != cls.kind:
            raise ValueError(f"must point at one of the {cls.kind}, but its type says {given}")
        return {**value, "type": cls.kind}


class ModelRef(ServerRef):
    kind = "responses_api_models"


class ResourcesRef(ServerRef):
    kind = "resources_servers"


class AgentRef(ServerRef):
    kind = "responses_api_agents"


class DatasetEntry(Section):
    """A dataset that goes with a server. The fields typed `Any` only describe it."""

    name: str = ""
    type: Literal["train", "validation", "example", "benchmark"] = "example"
    jsonl_fpath: Path
    num_repeats: Count = 1
    license: Any = None
    source: Any = None
    gitlab_identifier: Any = None
    huggingface_identifier: Any = None


@dataclass(frozen=True)
class FurtherFiles:
    """Files that a server reads although no field of a path's type names them, each under a name for messages."""

    files: dict[str, Path] = field(default_factory=dict)
    # Where the Python files among them find their modules.
    import_folders: list[Path] = field(default_factory=list)
    # Modules that are run by name, as with `python -m`.
    modules: list[str] = field(default_factory=list)


class ServerConfig(Section):
    """Where and how a server runs. None of these fields enters a run's fingerprint as it is."""

    # Other spellings of fields, each with the field that it means.
    aliases: ClassVar[dict[str, str]] = {}
    # Fields that the top-level setting of the same name sets too. The stronger layer wins.
    shared_settings: ClassVar[tuple[str, ...]] = ()
    # Whether the server has a `digests_in_use` of its own.
    has_digests_in_use: ClassVar[bool] = False

    host: Host | None = None
    port: Port | None = None
    public_url: Urls = Field(default_factory=list)
    replicas: Count = 1
    max_concurrent: Count | None = None
    max_queued: Annotated[int, Field(ge=0)] = 16384
    entrypoint: str | None = None
    python: str | None = None
    url: Urls = Field(default_factory=list)
    token: SecretStr | None = None
    datasets: list[DatasetEntry] = Field(default_factory=list)

    # NeMo Gym's descriptive fields.
    domain: Any = None
    description: Any = None
    verified: Any = None
    verified_url: Any = None
    value: Any = None
    dataset_name: Any = None

    @classmethod
    def own_fields(cls) -> set[str]:
        """The fields that subclasses declare."""
        subclasses = cls.__mro__[: cls.__mro__.index(ServerConfig)]
        return {name for subclass in subclasses for name in inspect.get_annotations(subclass)}

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        """Values for fields that a block leaves out, taken from top-level variables or the environment."""
        return {}

    def serves_editors(self) -> bool:
        """Whether users' editors call it, with the feedback token."""
        return False

    def extras(self) -> dict[str, str]:
        """The extras of this package that the server needs, each with the modules that show it is installed."""
        return {}

    def conflicts(self, servers: Mapping[str, "ServerConfig"]) -> Iterator[tuple[KeyPath, str]]:
        """Fields that can't work with each other or with the config's other valid servers, and why."""
        return iter(())

    def companions(self, fields: Json) -> dict[str, Json]:
        """Blocks of servers that this one brings along, each under the field that then refers to it.

        `fields` has this server's own, with paths as they were found.
        """
        return {}

    def further_files(self, fields: Json) -> FurtherFiles:
        """For the fingerprint. `fields` has this server's own, with paths as they were found."""
        return FurtherFiles()

    def digests_of_fields(self) -> dict[str, str | None]:
        """For the fingerprint: what stands there in place of a field, or beside the fields. None if it is unknown."""
        return {}

    def when_trained_by(self, trainer: Json) -> Json:
        """For a model: its fields that follow from those of the trainer that trains it. They must be `Operational`."""
        return {}

    def scores_rollouts(self) -> bool:
        """For an agent: whether `/run` works."""
        return True

    def routing(self) -> dict[str, str] | None:
        """For an agent that only hands rows on to the agents that it refers to: its data sources, with their agents."""
        return None

    def gives_token_ids(self) -> bool | None:
        """For a model. None where only the running server can tell."""
        return None

    @model_validator(mode="after")
    def _one_address_per_replica(self) -> "ServerConfig":
        if self.public_url and len(self.public_url) != self.replicas:
            raise ValueError(f"public_url must list one URL for each of the {self.replicas} replicas")
        if self.port and self.port + self.replicas > 65536:
            raise ValueError("replicas take consecutive ports, and these would pass 65535")
        return self


class OpaqueConfig(ServerConfig):
    """A server whose code we can't import: it runs elsewhere, or under another interpreter."""

    model_config = ConfigDict(extra="allow")

    timeout: Annotated[Positive, Operational] = 3600


class Implementation:
    """What an `app.py` defines. Annotating `config` with a `ServerConfig` subclass declares its fields."""

    kind: ClassVar[Kind]
    config: ServerConfig

    @classmethod
    def config_type(cls) -> type[ServerConfig]:
        if isinstance(assigned := getattr(cls, "config", None), type):
            raise DefinitionError(f"write `config: {assigned.__name__}` in {cls.__name__}, with a colon")
        owner = next(base for base in cls.__mro__ if "config" in getattr(base, "__annotations__", {}))
        declared = owner.__annotations__["config"]
        if isinstance(declared, str):  # from __future__ import annotations
            declared = getattr(owner, declared, None) or getattr(sys.modules[owner.__module__], declared, None)
        if not (isinstance(declared, type) and issubclass(declared, ServerConfig)):
            raise DefinitionError(f"{cls.__name__}.config must be annotated with a subclass of EnvironmentConfig")
        if taken := declared.own_fields() & _LAUNCH_FIELDS:
            raise DefinitionError(
                f"'{min(taken)}' says how every server is run; rename that field of {declared.__name__}"
            )
        return declared

    @classmethod
    def check_definition(cls) -> None:
        """Raise DefinitionError if the class can't be served."""
