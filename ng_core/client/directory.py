"""The address book of a mesh: its servers, and all that a client needs to call them by their keys."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ng_core.config.settings import LaunchSettings
from ng_core.fingerprint import Fingerprint
from ng_core.jsontext import Json

HEAD = "head_server"
# Calls wait this much longer under Ray, which with its default health checks has given up a silent node by then.
RAY_DETECTION_SECONDS = 90
Status = Literal["starting", "ready", "restarting", "unreachable"]


class ServerInstance(BaseModel):
    """One replica of a server, as `/server_instances` lists it."""

    model_config = ConfigDict(defer_build=True)

    process_name: str
    server_type: str
    name: str
    replica: int = 0
    url: str | None = None
    # Where other machines find it, if `url` is this machine's own way there.
    public_url: str | None = None
    pid: int | None = None
    status: Status = "starting"
    restarts: int = 0
    # How many GPUs a placement has given it.
    gpus: int = 0
    # How many engines it launches, if a placement says so. A server's rollouts are dealt out by this.
    engines: int | None = None
    # It runs elsewhere (`url`), so it is not trusted with the mesh token.
    external: bool = False
    # Seconds that a call to it may take. Our own servers enforce their own deadlines.
    timeout: float | None = None
    references: list[str] = Field(default_factory=list)
    datasets: list[Json] = Field(default_factory=list)
    fingerprint: Fingerprint = Field(default_factory=Fingerprint)
    # Of an agent: whether it serves `/run`, and for a multi_task_agent the agent that it is told each source goes to.
    scores: bool = True
    data_sources: dict[str, str] | None = None
    # Whether it has `generate_tasks`. None if only its own process can load its class.
    generates_tasks: bool | None = False
    # Whether it is known to open conversations itself, so that a row needs no prompt.
    writes_prompts: bool = False


class Directory(BaseModel):
    """All that a client needs to call servers by their keys."""

    model_config = ConfigDict(defer_build=True)

    instances: list[ServerInstance] = Field(default_factory=list)
    # Set where addresses can change.
    head_url: str | None = None
    token: str | None = None
    # Otherwise nothing is sent to a port of this machine that another user holds, unless the server is external.
    trusts_other_users: bool = False
    external_tokens: dict[str, str] = Field(default_factory=dict)
    unreachable_timeout: float
    max_body_bytes: int


def directory(settings: LaunchSettings, **known: Any) -> Directory:
    return Directory(unreachable_timeout=settings.unreachable_timeout, max_body_bytes=settings.max_body_bytes, **known)


def reached_from(key: str, instances: Iterable[ServerInstance]) -> list[str]:
    """A server and all that it refers to, directly or not."""
    references = {instance.process_name: instance.references for instance in instances}
    reached = [key]
    for name in reached:
        reached += [target for target in dict.fromkeys(references[name]) if target not in reached]
    return reached
