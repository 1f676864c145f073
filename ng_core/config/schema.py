"""The fields that every server has, and the types that implementations build their config from."""

import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, model_validator

from ng_core.config.capabilities import Capability, EngineSetup, TrainingSetup
from ng_core.config.kinds import KIND_NAMES, Kind
from ng_core.config.tree import KeyPath
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError, did_you_mean

_LAUNCH_FIELDS = {
    "host",
    "port",
    "public_url",
    "replicas",
    "max_concurrent",
    "max_queued",
    "entrypoint",
    "python",
    "url",
    "token",
    "datasets",
}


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
    name: str = Field(description="The server's top-level key.")
    type: str = Field(
        description="The server's kind. It may be left out, because the field that holds the reference implies it."
    )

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
    """An entry names a dataset that goes with a server."""

    name: str = Field(
        default="", description="A name for it. In a mixed dataset, a row's `data_source` may name an agent by this."
    )
    type: Literal["train", "validation", "example", "benchmark"] = Field(
        default="example",
        description="What it is for. A collection without an input takes the first `validation` entry, else "
        "`benchmark`, else `example`; a trainer takes the `train` and `validation` ones.",
    )
    jsonl_fpath: Path = Field(description="The dataset's file or folder, in any format that Rollmesh reads.")
    num_repeats: Count = Field(
        default=1,
        description="Rollouts for each row when a collection takes this entry, unless the setting `num_repeats` is "
        "given.",
    )
    license: Any = Field(default=None, description="NeMo Gym's note of its licence. It has no effect.")
    source: Any = Field(
        default=None,
        description="Where it comes from. `rollmesh` marks the shipped example rows, which a trainer takes only as a "
        "`train_fpath`.",
    )
    gitlab_identifier: Any = Field(
        default=None, description="NeMo Gym's note of where it is kept in GitLab. Nothing is downloaded."
    )
    huggingface_identifier: Any = Field(
        default=None, description="NeMo Gym's note of where it is kept on Hugging Face. Nothing is downloaded."
    )


@dataclass(frozen=True)
class FurtherFiles:
    """Files that a server reads although no field of a path's type names them, each under a name for messages."""

    files: dict[str, Path] = field(default_factory=dict)
    # Where the Python files among them find their modules.
    import_folders: list[Path] = field(default_factory=list)
    # Modules that are run by name, as with `python -m`.
    modules: list[str] = field(default_factory=list)


class ServerConfig(Section):
    """These fields say where and how a server runs. A run may resume under other addresses, replicas and limits."""

    # Other spellings of fields, each with the field that it means.
    aliases: ClassVar[dict[str, str]] = {}
    # Fields that the top-level setting of the same name sets too. The stronger layer wins.
    shared_settings: ClassVar[tuple[str, ...]] = ()
    # Whether the server has a `digests_in_use` of its own.
    has_digests_in_use: ClassVar[bool] = False

    host: Host | None = Field(
        default=None,
        description="The address to bind. Unset, it is `default_host`. Off loopback, callers need the mesh token.",
    )
    port: Port | None = Field(
        default=None,
        description="The port of the first replica; the others take the next ones. Unset or 0, each takes a free port.",
    )
    public_url: Urls = Field(
        default_factory=list, description="How other machines reach the server: one URL for each replica."
    )
    replicas: Count = Field(
        default=1,
        description="How many processes serve it. A rollout stays on one. `num_workers` means the same, except on a "
        "`rollout_worker`.",
    )
    max_concurrent: Count | None = Field(
        default=None, description="Requests that each replica works on at once. Unset, there is no limit."
    )
    max_queued: Annotated[int, Field(ge=0)] = Field(
        default=16384,
        description="Requests that may wait in each replica beyond `max_concurrent`. Further ones get a 429.",
    )
    entrypoint: str | None = Field(
        default=None,
        description="Your own implementation, as `file.py` or `file.py:Class`. Unset, or `app.py` under a built-in's "
        "name, means the built-in.",
    )
    python: str | None = Field(
        default=None,
        description="Another interpreter to run the server, which must have Rollmesh installed. Unset, it is the "
        "command's own.",
    )
    url: Urls = Field(
        default_factory=list, description="One URL or a list, for a server that runs elsewhere and is not started."
    )
    token: SecretStr | None = Field(default=None, description="The bearer token for a server that is given by `url`.")
    datasets: list[DatasetEntry] = Field(
        default_factory=list,
        description="Datasets that go with the server. A run that names no input uses those of its agent and of the "
        "servers that the agent refers to.",
    )

    domain: Any = Field(default=None, description="NeMo Gym's note of the subject area. It has no effect.")
    description: Any = Field(default=None, description="NeMo Gym's note of what the server does. It has no effect.")
    verified: Any = Field(
        default=None, description="NeMo Gym's note of whether the environment was checked. It has no effect."
    )
    verified_url: Any = Field(default=None, description="NeMo Gym's link to that check. It has no effect.")
    value: Any = Field(
        default=None, description="NeMo Gym's note of what training on it is good for. It has no effect."
    )
    dataset_name: Any = Field(default=None, description="NeMo Gym's note of the dataset's name. It has no effect.")

    @classmethod
    def own_fields(cls) -> set[str]:
        """The fields that subclasses declare."""
        subclasses = cls.__mro__[: cls.__mro__.index(ServerConfig)]
        return {name for subclass in subclasses for name in inspect.get_annotations(subclass)}

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        """Values for fields that a block leaves out, taken from top-level variables or the environment."""
        return {}

    @classmethod
    def choices(cls) -> dict[str, list[str]]:
        """For `ng_list`: a field that picks from a catalogue, with the values that are installed and runnable."""
        return {}

    def field_values(self) -> dict[str, Any]:
        """Return each field's value, including those that an `OpaqueConfig` has left unchecked."""
        # Without `iter`, a user's field named `keys` would make this pass for a mapping.
        return dict(iter(self))

    def declared_capabilities(self) -> set[Capability]:
        return set()

    def engine_setup(self) -> EngineSetup | None:
        """For a model. None if it has no engines apart from its own process."""
        return None

    def training_setup(self) -> TrainingSetup:
        return TrainingSetup()

    def compute_device(self) -> str:
        """A field named `device` declares it, also in a user's own class."""
        return str(self.field_values().get("device", "cpu"))

    def context_limit(self) -> int | None:
        """For a model: the most tokens in a sequence, if its config sets that."""
        return None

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
    """A server with a `url` runs elsewhere, so its implementation's own fields are not checked.

    This is also the config of a server whose code only another interpreter can import.
    """

    model_config = ConfigDict(extra="allow")

    timeout: Annotated[Positive, Operational] = Field(
        default=3600, description="Seconds for one call to a server that is given by `url`."
    )

    # Its class is unknown, so these go by what the block says under the built-ins' field names.
    def declared_capabilities(self) -> set[Capability]:
        return {Capability.CUTS_EPISODES} if self.field_values().get("rollout_steps") else set()

    def training_setup(self) -> TrainingSetup:
        values = self.field_values()
        return TrainingSetup(
            overwrites=bool(values.get("overwrite")),
            only_checks=bool(values.get("check")),
            is_embodied=bool(values.get("embodied")),
            takes_feedback=bool(values.get("feedback")),
        )

    def context_limit(self) -> int | None:
        limit = self.field_values().get("max_model_len")
        return limit if isinstance(limit, int) else None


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
