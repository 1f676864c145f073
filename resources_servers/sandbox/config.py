"""The sandbox server's fields."""

from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator

from ng_core.config.schema import Count, Operational, Positive, ServerConfig


class SandboxConfig(ServerConfig):
    """The server makes the sandboxes in which a model's code runs."""

    has_digests_in_use = True

    provider: Annotated[Literal["auto", "docker", "bubblewrap"], Operational] = Field(
        default="auto",
        description="What isolates a sandbox. `auto` takes bubblewrap, which starts faster, where no image or network "
        "is asked for, and otherwise Docker.",
    )
    default_image: str = Field(
        default="python:3.13-slim-bookworm",
        description="Docker's image where none is named, for reading Compose files, and for handing files to tests, "
        "which needs `python3` in it. Every image needs bash.",
    )
    images: dict[str, str] = Field(
        default_factory=dict,
        description="Shell-style patterns of image names, each with the local image to use instead. The first that "
        "matches counts.",
    )
    harnesses: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], Path] = Field(
        default_factory=dict,
        description="Folders of this machine that hold command-line agents, each under a name. A terminal task's "
        "sandbox has each at `/rollmesh/harnesses/NAME`, read-only, and its tests have none.",
    )
    max_containers: Annotated[Count, Operational] = Field(
        default=64,
        description="Sandboxes at once, each with its services, its tests and any run of its task's solution. More "
        "wait, and `ng_status` shows both counts.",
    )
    cpus: Positive | None = Field(
        default=None,
        description="The CPUs of each container, unless its task sets them; bubblewrap does not cap them. Unset, a "
        "terminal task has no limit and any other sandbox has 1.",
    )
    memory_mb: Count = Field(default=2048, description="The memory of each container in MiB, unless its task sets it.")
    disk_mb: Count = Field(
        default=4096,
        description="What each container may write in MiB, unless its task sets it. With Docker, volumes do not count.",
    )
    max_processes: Annotated[int, Field(ge=32)] = Field(
        default=512, description="The most processes and threads in each container."
    )
    allow_privileged: bool = Field(
        default=False,
        description="Lets a task's Compose file mount the host's paths, or use keys such as `privileged` and "
        "`cap_add`.",
    )
    lease: Annotated[Positive, Operational] = Field(
        default=60, description="Seconds after which a sandbox that no live rollout renews is removed."
    )
    build_timeout: Annotated[Positive, Operational] = Field(
        default=1800, description="Seconds to build a task's image, unless the task sets its own limit."
    )
    subnets: Annotated[str, Operational] = Field(
        default="10.213.0.0/16",
        description="The IPv4 range, from /8 to /24, that each sandbox's networks are cut from.",
    )

    @field_validator("subnets")
    @classmethod
    def _large_enough(cls, subnets: str) -> str:
        if not 8 <= IPv4Network(subnets).prefixlen <= 24:
            raise ValueError("must be a range from /8 to /24")
        return subnets

    def extras(self) -> dict[str, str]:
        return {"docker": "docker"} if self.provider == "docker" else {}
