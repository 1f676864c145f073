"""The sandbox server's fields."""

from ipaddress import IPv4Network
from typing import Annotated, Literal

from pydantic import Field, field_validator

from ng_core.config.schema import Count, Operational, Positive, ServerConfig


class SandboxConfig(ServerConfig):
    has_digests_in_use = True

    provider: Annotated[Literal["auto", "docker", "bubblewrap"], Operational] = "auto"
    default_image: str = "python:3.13-slim-bookworm"
    images: dict[str, str] = Field(default_factory=dict)
    max_containers: Annotated[Count, Operational] = 64
    cpus: Positive | None = None
    memory_mb: Count = 2048
    disk_mb: Count = 4096
    max_processes: Annotated[int, Field(ge=32)] = 512
    allow_privileged: bool = False
    lease: Annotated[Positive, Operational] = 60
    build_timeout: Annotated[Positive, Operational] = 1800
    subnets: Annotated[str, Operational] = "10.213.0.0/16"

    @field_validator("subnets")
    @classmethod
    def _large_enough(cls, subnets: str) -> str:
        if not 8 <= IPv4Network(subnets).prefixlen <= 24:
            raise ValueError("must be a range from /8 to /24")
        return subnets

    def extras(self) -> dict[str, str]:
        return {"docker": "docker"} if self.provider == "docker" else {}
