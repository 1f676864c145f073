"""Which environment to make, and what the policy sees of it."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from ng_core.config.schema import Code, Count, Operational, Positive
from ng_core.jsontext import Json
from resources_servers.simulation.config import MAX_ENVS, SESSION_LEASE, SimulatorConfig


class GymnasiumConfig(SimulatorConfig):
    """The server runs any Gymnasium environment, for an `embodied_agent`."""

    env_id: Annotated[str, Field(min_length=1), AfterValidator(lambda id: Code(id) if ".py:" in id else id)] = Field(
        description="A Gymnasium id, where `module:Id` imports the module first, or `file.py:name` of a class or "
        "function that makes an environment."
    )
    env_kwargs: Json = Field(
        default_factory=dict,
        description="Arguments for making the environment. `render_mode` is refused, because `image_size` and an "
        "agent's `video_dir` set it.",
    )
    max_episode_steps: Count | None = Field(
        default=None,
        description="An episode is truncated after this many steps. Unset, it is the environment's own limit, else "
        "10,000.",
    )
    reward: Literal["environment", "success"] = Field(
        default="environment",
        description="`environment` passes on its rewards. `success` pays 1 and terminates when the info's `success` or "
        "`is_success` is first true, and otherwise pays 0.",
    )
    image_size: tuple[Count, Count] | None = Field(
        default=None,
        description="`[height, width]` of a rendered frame that is added to each observation, as the camera `render`. "
        "Unset, none is added.",
    )
    hide_state: bool = Field(default=False, description="Gives the policy only images.")
    envs_per_process: Annotated[Count | None, Operational] = Field(
        default=None,
        description="Steps a rollout's environments in processes of their own, with this many in each. Unset, they "
        "step in the server, which is faster for simple ones.",
    )
    max_envs: Annotated[Count, Operational] = Field(default=64, description=MAX_ENVS)
    session_lease: Annotated[Positive, Operational] = Field(default=60, description=SESSION_LEASE)

    @property
    def is_metaworld(self) -> bool:
        return self.env_id.removeprefix("metaworld:").startswith("Meta-World/")

    def extras(self) -> dict[str, str]:
        return {"gymnasium": "gymnasium safetensors PIL websockets"} | (
            {"metaworld": "metaworld"} if self.is_metaworld else {}
        )

    @model_validator(mode="after")
    def _renders_when_needed(self) -> "GymnasiumConfig":
        if "render_mode" in self.env_kwargs:
            raise ValueError("leave render_mode out of env_kwargs; image_size and an agent's video_dir set it")
        return self
