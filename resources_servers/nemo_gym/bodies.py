"""Our rows and responses as NeMo Gym's strict models take them, and its results as we keep them. No I/O."""

from pydantic import Field, FiniteFloat

from ng_core.jsontext import Json
from ng_core.protocol.apis.as_responses import with_required_fields
from ng_core.protocol.apis.bodies import new_id
from ng_core.protocol.body import Body
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.responses import without_nulls
from ng_core.protocol.rows import OUTPUT_FIELDS, check_score

PARAMS = "responses_create_params"
# Sampling parameters that only we have.
_UNKNOWN_TO_THEM = ("top_k", "seed", "stop")
_USAGE_DETAILS = {
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}
_NOT_FOR_VERDICTS = OUTPUT_FIELDS - {"reward"} | {PARAMS, "agent_ref", "mask_sample", "failure_kind"}


class ResetResult(Body):
    observation: str | None = None
    info: Json = Field(default_factory=dict)


class StepResult(ResetResult):
    reward: FiniteFloat
    terminated: bool
    truncated: bool


def their_row(row: Json) -> Json:
    params = without_nulls(row.get(PARAMS) or {"input": []})
    return row | {PARAMS: {name: value for name, value in params.items() if name not in _UNKNOWN_TO_THEM}}


def their_response(response: Json) -> Json:
    """What is filled in here, small model servers and hand-written responses leave out."""
    filled = with_required_fields(without_nulls(response), {"model": "unknown"})
    if usage := filled.get("usage"):
        details = {name: zeros | without_nulls(usage.get(name) or {}) for name, zeros in _USAGE_DETAILS.items()}
        filled["usage"] = usage | details
    return filled | {"output": [_their_item(item) for item in filled.get("output", ())]}


def _their_item(item: Json) -> Json:
    """NeMo Gym would take a message that lacks any of these for an input, and its verifiers pass over those."""
    if item.get("type", "message") != "message" or item.get("role") not in ("assistant", None):
        return item
    content = item.get("content") or []
    parts = [{"type": "output_text", "text": content}] if isinstance(content, str) else content
    parts = [{"annotations": []} | without_nulls(part) if part.get("type") == "output_text" else part for part in parts]
    return {"type": "message", "id": new_id("msg"), "role": "assistant"} | without_nulls(item) | {"content": parts}


def verdict_in(result: Json, row: Json, server: str) -> Json:
    """The reward and the verifier's own fields, without its echo of the row. A masked result is an error."""
    scored = {name: value for name, value in result.items() if name != "response"}
    check_score(scored, server, foreign_row={})
    older_flags = result.get("instance_config")
    if result.get("_ng_failure_class") or (isinstance(older_flags, dict) and older_flags.get("mask_sample")):
        reason = result.get("failure_reason") or result.get("_ng_failure_class") or "the result is masked (mask_sample)"
        raise MeshError(ErrorType.NO_SCORE, str(reason), server=server)
    echoed = {name for name, value in row.items() if name != "reward" and result.get(name) == value}
    return {name: value for name, value in result.items() if name not in _NOT_FOR_VERDICTS and name not in echoed}
