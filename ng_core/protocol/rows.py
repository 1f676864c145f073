"""A dataset's row on its way to a score: its models, and the fields that a rollout adds to it."""

import math

from ng_core.jsontext import Json
from ng_core.protocol.body import Body
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.failure import with_progress
from ng_core.protocol.responses import (
    Response,
    ResponsesRequest,
)

# A scored row lists here the further fields that its verifier gave it, which look just like the task's columns.
VERDICT_FIELDS = "_ng_verdict_fields"
# Before the name of a reward's part, among a row's metrics.
PART_PREFIX = "rewards/"
# What a scored rollout adds to its row, besides the verifier's fields.
OUTPUT_FIELDS = frozenset({"response", "reward", "termination", "_ng_task_index", "_ng_rollout_index", VERDICT_FIELDS})


def check_score(result: Json, server: str, foreign_row: Json | None = None) -> None:
    """Refuse a result that is no real score.

    NeMo Gym's servers mark some with a reward of 0 and a flag. For one of those, pass the row that it echoes.
    """
    reward = result.get("reward")
    flags = ("mask_sample", "failure_kind")
    if foreign_row is not None and any(result.get(flag) and result[flag] != foreign_row.get(flag) for flag in flags):
        reason = result.get("failure_reason") or result.get("failure_kind") or "the result is masked (mask_sample)"
        error = MeshError(ErrorType.NO_SCORE, str(reason), server=server)
    elif not isinstance(reward, int | float) or not (abs(reward) < math.inf):
        error = MeshError(ErrorType.BAD_REPLY, "the reward is missing or not a finite number", server=server)
    else:
        return
    response = result.get("response")
    raise with_progress(error, response=response if isinstance(response, dict) else None)


def keep_aside(row: Json, name: str) -> None:
    """Move a column out of an output field's way, to `input_<name>`."""
    spare = f"input_{name}"
    while spare in row:
        spare = f"input_{spare}"
    row[spare] = row.pop(name)


def metrics_in(row: Json) -> dict[str, float]:
    """Return the numbers that runs report as means: the verdict's fields, the reward's parts, and `metrics`."""
    found: Json = {}
    if isinstance(names := row.get(VERDICT_FIELDS), list):
        found |= {name: row.get(name) for name in names if isinstance(name, str)}
    if isinstance(parts := row.get("rewards"), dict):
        found |= {PART_PREFIX + name: value for name, value in parts.items()}
    if isinstance(listed := row.get("metrics"), dict):
        found |= listed
    # The bound keeps sums and squares finite.
    return {
        name: float(value) for name, value in found.items() if isinstance(value, int | float) and abs(value) < 1e100
    }


class RunRequest(Body):
    """A dataset row. Its other fields are the task."""

    responses_create_params: ResponsesRequest


class VerifyRequest(Body):
    """A dataset row with the model's response."""

    response: Response


class ScoredRow(Body):
    """A dataset row with the model's response, its reward, and the verifier's further fields."""

    response: Response
    reward: float
    termination: str | None = None
