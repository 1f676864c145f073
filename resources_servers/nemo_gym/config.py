"""The fields of a NeMo Gym server: a few of ours, and any others, which are its own."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field, model_validator

from ng_core.config.nemo_gym.package import Package, find_package
from ng_core.config.schema import ModelRef, Operational, Positive, ServerConfig
from ng_core.config.tree import KeyPath, leaves, map_leaves
from ng_core.jsontext import Json
from ng_core.protocol.errors import UsageError
from resources_servers.nemo_gym.hazards import NEEDED_FILES, RUN_THE_MODELS_CODE, UNPLAYABLE, hazard_of

# Every server of ours accepts these, and some of NeMo Gym's need them.
_NOTES = ("domain", "description", "verified", "verified_url", "value", "dataset_name")


class NemoGymConfig(ServerConfig):
    """One of NeMo Gym's own resources servers. Any field that is not listed here must be one of its own."""

    model_config = ConfigDict(extra="allow")
    shared_settings: ClassVar[tuple[str, ...]] = ("nemo_gym_python", "unresponsive_timeout")

    nemo_gym_server: str = Field(
        pattern=r"^\w+$",
        description="The server's folder in NeMo Gym's `resources_servers`. For a block in one of NeMo Gym's files, it "
        "is the implementation's name.",
    )
    nemo_gym_python: Annotated[str, Operational] = Field(
        description="The interpreter that has NeMo Gym installed. The setting of this name sets it."
    )
    trusted: Annotated[bool, Operational] = Field(
        default=False,
        description="Lets the server download, call outside services and run the model's code, as you and without a "
        "sandbox. Without it, a server that does so is sandboxed or refused.",
    )
    call_timeout: Annotated[Positive, Operational] = Field(
        default=600, description="Seconds for one tool call, step or verification."
    )
    unresponsive_timeout: Annotated[Positive, Operational] = Field(
        default=60,
        description="Seconds that NeMo Gym's process may be silent before it is restarted. The setting of this name "
        "sets it.",
    )
    session_lease: Annotated[Positive, Operational] = Field(
        default=600, description="Seconds after which a session that no live rollout renews is closed."
    )

    @model_validator(mode="before")
    @classmethod
    def _type_references(cls, fields: Any) -> Any:
        """The launcher finds the servers that this one needs by the type of the references to them."""
        return _with_references(fields, "") if isinstance(fields, dict) else fields

    @property
    def package(self) -> Package:
        return find_package(self.nemo_gym_python)

    @property
    def program(self) -> Path:
        return self.package.server_folder(self.nemo_gym_server) / (self.entrypoint or "app.py")

    @property
    def is_sandboxed(self) -> bool:
        return self.nemo_gym_server in RUN_THE_MODELS_CODE and not self.trusted

    def model_keys(self) -> set[str]:
        return {value.name for _, value in leaves(self.model_extra) if isinstance(value, ModelRef)}

    def fields_for_nemo_gym(self) -> Json:
        notes = self.model_dump(include=set(_NOTES), exclude_none=True)
        own = map_leaves(self.model_extra, lambda _, value: dict(value) if isinstance(value, ModelRef) else value)
        return {"entrypoint": self.entrypoint or "app.py", "domain": "other", **notes, **own}

    def conflicts(self, servers: Mapping[str, ServerConfig]) -> Iterator[tuple[KeyPath, str]]:
        try:
            obstacle = self.obstacle()
        except UsageError as error:
            yield ("nemo_gym_python",), str(error)
            return
        if obstacle:
            yield (), f"NeMo Gym's {self.nemo_gym_server} {obstacle}"

    def obstacle(self) -> str | None:
        """Why the server is not started, in words that follow its name."""
        allow = "to allow that, set `trusted: true` on this server"
        if not self.program.is_file():
            return f"is no server: its package has no {self.program.relative_to(self.program.parents[2])}"
        if reason := UNPLAYABLE.get(self.nemo_gym_server):
            return reason
        needed = self.field_values().get("db_fpath") or NEEDED_FILES.get(self.nemo_gym_server)
        if self.nemo_gym_server in NEEDED_FILES and not (self.program.parent / str(needed)).exists():
            return f"needs the file {needed} in its folder, which it does not ship; its README says how to get it"
        if not self.trusted and (hazard := hazard_of(self.nemo_gym_server, self.package.version)):
            return f"{hazard}; {allow}"
        if self.is_sandboxed and not shutil.which("bwrap"):
            return f"runs the model's code, and without bubblewrap would do so outside a sandbox; {allow}"
        if self.is_sandboxed and self.model_keys():
            return f"runs the model's code, and would have to do so outside a sandbox to reach a model; {allow}"
        return None


def _with_references(value: Any, name: str) -> Any:
    is_short_form = name.endswith("model_server") and value and isinstance(value, str | dict)
    if is_short_form or (isinstance(value, dict) and value.get("type") == ModelRef.kind):
        return ModelRef.model_validate(value)
    if isinstance(value, dict):
        return {key: _with_references(member, str(key)) for key, member in value.items()}
    if isinstance(value, list):
        return [_with_references(member, "") for member in value]
    return value
