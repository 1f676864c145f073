"""Which environment to make, and what the policy sees of it."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from ng_core.config.schema import Code, Count, Operational, Positive, ServerConfig
from ng_core.jsontext import Json


class GymnasiumConfig(ServerConfig):
    # A Gymnasium id, or `file.py:name` of what makes an environment.
    env_id: Annotated[str, Field(min_length=1), AfterValidator(lambda id: Code(id) if ".py:" in id else id)]
    env_kwargs: Json = Field(default_factory=dict)
    max_episode_steps: Count | None = None
    reward: Literal["environment", "success"] = "environment"
    # Height and width of a rendered frame that is added to each observation.
    image_size: tuple[Count, Count] | None = None
    hide_state: bool = False
    max_envs: Annotated[Count, Operational] = 64
    session_lease: Annotated[Positive, Operational] = 60

    @property
    def is_metaworld(self) -> bool:
        return self.env_id.removeprefix("metaworld:").startswith("Meta-World/")

    def extras(self) -> dict[str, str]:
        return {"gymnasium": "gymnasium safetensors PIL"} | ({"metaworld": "metaworld"} if self.is_metaworld else {})

    @model_validator(mode="after")
    def _renders_when_needed(self) -> "GymnasiumConfig":
        if "render_mode" in self.env_kwargs:
            raise ValueError("leave render_mode out of env_kwargs; image_size and an agent's video_dir set it")
        return self
