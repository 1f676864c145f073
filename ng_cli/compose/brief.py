"""A server's own part of the config, which is all that its container is told."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from ng_cli.compose.files import files_of, reached_by
from ng_cli.compose.mounts import own_output_dir
from ng_core.client.directory import HEAD, ServerInstance
from ng_core.config.implementations import ServerCode, load_class, missing_extras
from ng_core.config.kinds import Kind
from ng_core.config.load import MeshConfig
from ng_core.config.placement import Plan
from ng_core.config.schema import ServerConfig
from ng_core.config.servers import ServerSpec
from ng_core.config.settings import LaunchSettings, Settings
from ng_core.config.tree import Node, Origin, leaves
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError
from ng_core.scrubbing import Scrubber
from rollmesh.launch.layout import instances_of

# In a server's container, the folder of its socket. In the config's, this has such a folder for each key.
SOCKET_FOLDER = Path("/run/brief")
SOCKET_NAME = "socket"


class Block(BaseModel):
    """A server's config. Of one that is only called, it has no source, and no field but its token."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    kind: Kind
    implementation: str
    references: list[str]
    fields: Json
    source: ServerCode | None = None


class Brief(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    settings: Json
    servers: dict[str, Block]
    instances: list[ServerInstance]
    placement: Plan | None
    # The config without secrets, which the head server shows and a trainer saves.
    public: Json
    files: list[Path]
    # Those that occur above, so that logs can be kept free of them.
    secrets: list[str] = []

    @classmethod
    def of(cls, config: MeshConfig, key: str) -> "Brief":
        spec = config.servers[key] if key != HEAD else None
        reached = reached_by(config, key) if spec else []
        settings = config.settings.model_dump(mode="json", include=set(LaunchSettings.model_fields))
        settings |= {"server": key, "output_dir": str(own_output_dir(config.settings.output_dir, spec))}
        if token := config.settings.mesh_token:
            settings["mesh_token"] = token.get_secret_value()
        # The URL of a server that runs elsewhere may hold a password.
        known = [i for i in instances_of(config) if not i.external or key == HEAD or i.process_name in reached]
        brief = cls(
            settings=settings,
            servers={name: _block(config.servers[name], is_own=name == key) for name in reached},
            instances=known,
            placement=config.placement and _as_seen_by(key, config.placement),
            public=config.public if spec is None or spec.kind == "trainer_server" else {},
            files=sorted(files_of(config, key)),
        )
        told = [str(value) for _, value in leaves(brief.model_dump())]
        brief.secrets = [secret for secret in config.scrub.secrets if any(secret in text for text in told)]
        return brief

    def to_config(self) -> MeshConfig:
        if missing := next((file for file in self.files if not file.exists()), None):
            raise UsageError(f"the config now needs {missing}, which this container lacks; run ng_compose again")
        return MeshConfig(
            settings=Settings.model_validate(self.settings),
            servers={key: _spec(key, block) for key, block in self.servers.items()},
            public=self.public,
            tree=Node({}, Origin()),
            scrub=Scrubber(self.secrets),
            problems=[],
            placement=self.placement,
        )


def _as_seen_by(key: str, plan: Plan) -> Plan:
    """A container has only its server's GPUs, and numbers them from 0."""
    if key not in plan.servers:
        return plan
    placed = plan.servers[key]
    reserved = sorted({gpu for slot in placed.slots for gpu in slot.gpus})
    slots = [slot._replace(gpus=tuple(map(reserved.index, slot.gpus))) for slot in placed.slots]
    return replace(plan, servers=plan.servers | {key: placed._replace(slots=slots)})


def _block(spec: ServerSpec, *, is_own: bool) -> Block:
    block = Block(kind=spec.kind, implementation=spec.implementation, references=spec.references, fields={})
    if is_own:
        block.fields = spec.launch_fields()
        block.source = spec.source
    elif spec.valid.token:
        block.fields = {"token": spec.valid.token.get_secret_value()}
    return block


def _spec(key: str, block: Block) -> ServerSpec:
    config_type = load_class(block.source).config_type() if block.source else ServerConfig
    config = config_type.model_validate(block.fields)
    return ServerSpec(
        key,
        block.kind,
        block.implementation,
        block.fields,
        source=block.source,
        config_type=config_type,
        config=config,
        references=block.references,
        missing_extras=missing_extras(config, block.implementation),
    )
