"""Which of ManiSkill's tasks to make, and what the policy sees of it."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from ng_core.config.schema import Count, Operational
from ng_core.jsontext import Json
from resources_servers.simulation.config import SimulatorConfig

# Arguments of ManiSkill's that the server sets, each with what decides it.
_SET_BY = {
    "num_envs": "the agent's num_envs",
    "obs_mode": "the field obs_mode",
    "control_mode": "the field control_mode",
    "max_episode_steps": "the field max_episode_steps",
    "sim_backend": "the field device",
    "render_mode": "an agent's video_dir",
}


class ManiSkillConfig(SimulatorConfig):
    """The server runs one of ManiSkill's tasks for an `embodied_agent`, and makes its rows."""

    env_id: Annotated[str, Field(min_length=1)] = Field(
        default="PickCube-v1", description="The task's id. `module:Id` first imports a module that registers it."
    )
    obs_mode: Literal["rgb", "rgb+segmentation", "state", "state+rgb"] = Field(
        default="rgb",
        description="`rgb` gives the cameras and the robot's own state, `state` the objects' too but no camera, and "
        "`state+rgb` all of it. `rgb+segmentation` gives what `rgb` does, for tasks that take no other mode.",
    )
    control_mode: str | None = Field(
        default=None, description="The robot's controller, such as `pd_ee_delta_pose`. Unset, it is the robot's first."
    )
    image_size: tuple[Count, Count] | None = Field(
        default=None, description="`[height, width]` of every camera. Unset, each has the task's own size."
    )
    env_kwargs: Json = Field(default_factory=dict, description="Further arguments for making the environment.")
    instruction: Annotated[str, Field(min_length=1)] | None = Field(
        default=None,
        description="What the policy is told where a row has no prompt. Unset, it is the task's own instruction, which "
        "most tasks lack.",
    )
    reward: Literal["success", "environment"] = Field(
        default="success",
        description="`success` pays 1 and terminates at the first success. `environment` passes on the task's rewards, "
        "and plays on after a success.",
    )
    max_episode_steps: Count | None = Field(
        default=None, description="An episode is truncated after this many steps. Unset, it is the task's own limit."
    )
    validation_rows: Annotated[Count, Field(le=1024)] = Field(
        default=4, description="Rows in the validation split. Each plays the agent's `num_envs` episodes."
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], Operational] = Field(
        default="auto",
        description="`cuda` simulates a rollout's environments as one batch on a GPU, and `cpu` each in a process of "
        "its own. `auto` takes a GPU if there is one.",
    )

    def extras(self) -> dict[str, str]:
        return {"maniskill": "mani_skill safetensors websockets"}

    @model_validator(mode="after")
    def _sets_each_argument_once(self) -> "ManiSkillConfig":
        for name, setter in _SET_BY.items():
            if name in self.env_kwargs:
                raise ValueError(f"leave {name} out of env_kwargs; {setter} sets it")
        if self.image_size and self.obs_mode == "state":
            raise ValueError("image_size has no use with obs_mode: state, which has no camera")
        return self
