"""What a trainer says of its run to whoever watches it. No I/O."""

from pydantic import BaseModel, Field

from ng_core.jsontext import Json
from ng_core.protocol.body import ErrorDetail


class TrainerStatus(BaseModel, defer_build=True):
    # What the run is doing, or how it has ended: "done", "stopped" or "failed".
    state: str
    step: int
    groups_running: int
    # Only for a run that learns from feedback.
    reports_waiting: int | None = Field(default=None, exclude_if=lambda count: count is None)
    max_steps: int | None
    folder: str
    # The latest one.
    checkpoint: str | None
    # That of the best validation.
    best_checkpoint: str | None = None
    # The latest rows of `metrics.jsonl`.
    metrics: list[Json]
    error: ErrorDetail | None


class StepLoad(BaseModel, defer_build=True):
    """Where the time of one step went."""

    step_seconds: float
    update_seconds: float
    sync_seconds: float
    # For how long a group was being sampled, and the part of that in which the model was at work. If sampling runs
    # ahead, `sample_seconds` says neither: it is only what the trainer had to wait.
    group_seconds: float
    group_model_seconds: float
    # The most that the engines can have worked for: that part, or the time in which any group ran, if that is less.
    sampler_seconds: float


class LoadReport(BaseModel, defer_build=True):
    """What a launcher needs in order to move devices between a trainer and its sampler."""

    max_staleness: int
    # This process's latest steps, without those in which sampling was getting up to speed or running out.
    steps: list[StepLoad]
    # What its first steps took, which are not among those.
    warm_up_seconds: list[float]
    # The step of the first checkpoint at which it can have no rollout running. None if that is the run's end.
    drain_step: int | None
    # Whether it has been told to wait there.
    is_draining: bool
