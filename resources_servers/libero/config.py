"""Which of LIBERO's tasks to play, and how a row names one."""

from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, model_validator

from ng_core.config.schema import Count, Operational, Whole
from resources_servers.simulation.config import SimulatorConfig

SuiteName = Literal["libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90"]
# Each task comes with this many starting states.
STATES = 50


class Suite(NamedTuple):
    tasks: int
    # The limit under which OpenVLA's and OpenPI's results were published.
    max_episode_steps: int


SUITES: dict[SuiteName, Suite] = {
    "libero_spatial": Suite(10, 220),
    "libero_object": Suite(10, 280),
    "libero_goal": Suite(10, 300),
    "libero_10": Suite(10, 520),
    "libero_90": Suite(90, 400),
}


class Start(BaseModel, extra="forbid", defer_build=True):
    """A row's `reset_options`."""

    suite: SuiteName
    task: Whole
    # The seed picks among the starting states from this one on.
    first_state: Annotated[int, Field(ge=0, lt=STATES)] = 0

    @model_validator(mode="after")
    def _task_exists(self) -> "Start":
        _require_task(self.suite, self.task)
        return self


class LiberoConfig(SimulatorConfig):
    """The server runs LIBERO for an `embodied_agent`, and makes the rows of its tasks."""

    suite: SuiteName = Field(
        default="libero_spatial",
        description="`libero_spatial`, `libero_object`, `libero_goal`, `libero_10` or `libero_90`.",
    )
    tasks: Annotated[list[Whole], Field(min_length=1)] | None = Field(
        default=None, description="The numbers of the suite's tasks to make rows of, from 0. Unset, it is all of them."
    )
    validation_states: Annotated[Count, Field(le=STATES)] = Field(
        default=STATES, description="Validation plays each task from this many of its 50 starting states, the first."
    )
    hold_out: bool = Field(default=False, description="Keeps training away from the states that validation plays.")
    image_size: tuple[Count, Count] = Field(default=(256, 256), description="`[height, width]` of both cameras.")
    idle_steps: Whole = Field(
        default=10, description="Steps with an open, still gripper before an episode, in which the objects settle."
    )
    max_episode_steps: Count | None = Field(
        default=None,
        description="An episode is truncated after this many steps, not counting the idle ones. Unset, it is 220, 280, "
        "300, 520 or 400, in the order of the suites above.",
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], Operational] = Field(
        default="auto",
        description="`cuda` draws through EGL, and `cpu` through OSMesa. `auto` takes a GPU that has EGL, if there is "
        "one. `MUJOCO_GL` overrides it.",
    )

    @property
    def task_numbers(self) -> list[int]:
        return self.tasks or list(range(SUITES[self.suite].tasks))

    def extras(self) -> dict[str, str]:
        return {"libero": "libero robosuite safetensors websockets"}

    @model_validator(mode="after")
    def _has_tasks_and_states(self) -> "LiberoConfig":
        _require_task(self.suite, max(self.task_numbers))
        if self.hold_out and self.validation_states == STATES:
            raise ValueError(f"hold_out leaves no state to train on; set validation_states below {STATES}")
        return self


def _require_task(suite: SuiteName, task: int) -> None:
    if task >= (count := SUITES[suite].tasks):
        raise ValueError(f"{suite} has the tasks 0 to {count - 1}, and not {task}")
