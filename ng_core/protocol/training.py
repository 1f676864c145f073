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
