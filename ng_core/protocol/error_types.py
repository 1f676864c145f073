"""The types of error that servers report, in one table."""

from enum import Enum, StrEnum, auto
from typing import Self


class Severity(Enum):
    # It fails one rollout, or one call.
    ROLLOUT = auto()
    # Every further rollout would meet it too, so a run stops.
    RUN = auto()


_RETRY = True
_FINAL = False


class ErrorType(StrEnum):
    """Each row has the name on the wire, the HTTP status, whether another attempt may succeed, and the severity.

    An error takes its status and its retry from here, unless the place that raises it knows better.
    """

    status: int
    retryable: bool
    severity: Severity

    def __new__(
        cls, name: str, status: int = 502, retryable: bool = _FINAL, severity: Severity = Severity.ROLLOUT
    ) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        member.status = status
        member.retryable = retryable
        member.severity = severity
        return member

    @classmethod
    def _missing_(cls, name: object) -> Self:
        """A type from a stored run, a script or a server of another version keeps its name."""
        other = str.__new__(cls, name)
        other._name_ = "OTHER"
        other._value_ = str(name)
        other.status = 502
        other.retryable = _FINAL
        other.severity = Severity.ROLLOUT
        return other

    # Any call
    INVALID_REQUEST = "invalid_request", 400, _FINAL
    UNAUTHORIZED = "unauthorized", 401, _FINAL, Severity.RUN
    FORBIDDEN = "forbidden", 403, _FINAL
    NOT_FOUND = "not_found", 404, _FINAL
    STATE_LOST = "state_lost", 410, _RETRY
    TOO_LARGE = "too_large", 413, _FINAL
    TOO_DEEP = "too_deep", 422, _FINAL
    OVERLOADED = "overloaded", 429, _RETRY
    INTERNAL_ERROR = "internal_error", 500, _FINAL
    BAD_CONFIG = "bad_config", 500, _FINAL, Severity.RUN
    TIMEOUT = "timeout", 500, _FINAL
    STOPPING = "stopping", 500, _RETRY
    NOT_READY = "not_ready", 503, _RETRY

    # The way to another server
    UNREACHABLE = "unreachable", 502, _FINAL, Severity.RUN
    CONNECTION_LOST = "connection_lost", 502, _RETRY
    CALL_ABANDONED = "call_abandoned", 502, _RETRY
    BAD_REPLY = "bad_reply", 502, _FINAL
    HTTP_ERROR = "http_error", 502, _FINAL

    # Tasks
    INVALID_ROW = "invalid_row", 500, _FINAL
    INVALID_TASK = "invalid_task", 422, _FINAL
    TASK_CHANGED = "task_changed", 500, _FINAL
    UNREADABLE_GOLD = "unreadable_gold", 422, _FINAL
    MISSING_LIBRARY = "missing_library", 422, _FINAL

    # Models
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded", 400, _FINAL
    CONTENT_FILTER = "content_filter", 502, _FINAL
    ENGINE_ERROR = "engine_error", 502, _FINAL
    POLICY_ERROR = "policy_error", 500, _FINAL
    UPSTREAM_REJECTED = "upstream_rejected", 400, _FINAL
    UPSTREAM_UNAVAILABLE = "upstream_unavailable", 502, _RETRY
    UPSTREAM_BAD_REPLY = "upstream_bad_reply", 502, _RETRY
    UPSTREAM_UNAUTHORIZED = "upstream_unauthorized", 502, _FINAL, Severity.RUN
    UPSTREAM_OUT_OF_QUOTA = "upstream_out_of_quota", 502, _FINAL, Severity.RUN
    UPSTREAM_NOT_FOUND = "upstream_not_found", 502, _FINAL, Severity.RUN

    # Agents
    AGENT_ERROR = "agent_error", 500, _FINAL
    MODEL_NOT_CALLED = "model_not_called", 500, _FINAL
    BAD_CLAIM = "bad_claim", 502, _FINAL

    # Environments and graders
    ENVIRONMENT_ERROR = "environment_error", 500, _FINAL
    NOT_REPLAYABLE = "not_replayable", 422, _FINAL
    NO_SCORE = "no_score", 502, _FINAL
    MCP_ERROR = "mcp_error", 502, _FINAL
    REQUEST_TOO_LONG = "request_too_long", 502, _FINAL
    JUDGE_CUT_OFF = "judge_cut_off", 502, _FINAL
    JUDGE_UNREADABLE = "judge_unreadable", 502, _FINAL
    GRADER_LOST = "grader_lost", 500, _RETRY
    EXTRACTOR_LOST = "extractor_lost", 500, _RETRY

    # Sandboxes
    NO_SANDBOX = "no_sandbox", 500, _FINAL, Severity.RUN
    SANDBOX_FAILED = "sandbox_failed", 500, _RETRY
    # What ran in the sandbox has made it unusable. Only the caller knows whose code that was.
    SANDBOX_BROKEN = "sandbox_broken", 409, _FINAL
    IMAGE_UNAVAILABLE = "image_unavailable", 500, _FINAL
    UNKNOWN_CONTEXT = "unknown_context", 404, _RETRY
    TESTS_UNUSABLE = "tests_unusable", 500, _FINAL

    # Weights and training
    BAD_WEIGHTS = "bad_weights", 400, _FINAL
    WEIGHTS_NOT_FOUND = "weights_not_found", 400, _FINAL
    WEIGHTS_MISSING = "weights_missing", 503, _RETRY
    STALE_WEIGHTS = "stale_weights", 500, _FINAL
    RUN_BROKE = "run_broke", 500, _FINAL

    # Feedback
    NO_FEEDBACK = "no_feedback", 409, _FINAL
    UNKNOWN_COMPLETION = "unknown_completion", 404, _FINAL
    UNTRAINABLE = "untrainable", 422, _FINAL
    STORAGE_FAILED = "storage_failed", 507, _RETRY
