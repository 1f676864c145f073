"""Why a reply ended, in the words of the providers and engines that we know. No I/O."""

from enum import Enum


class Ending(Enum):
    # The model ended its turn.
    OWN = "own"
    # It ran into a limit on tokens.
    CUT = "cut"
    # The provider withheld or broke off the reply.
    FILTERED = "filtered"


_REASONS = {
    Ending.OWN: {"stop", "tool_calls", "tool_call", "tool_use", "function_call", "end_turn", "stop_sequence"}
    | {"eos", "eos_token", "complete", "completed"}
    # Gemini's word for a call that does not parse. To ask again would hide the model's mistake.
    | {"malformed_function_call"},
    Ending.CUT: {"length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"},
    Ending.FILTERED: {"content_filter", "content_filtered", "guardrail_intervened", "refusal", "sensitive"}
    | {"safety", "recitation", "prohibited_content", "blocklist", "spii"},
}
_ENDINGS = {reason: ending for ending, reasons in _REASONS.items() for reason in reasons}


def ending_of(reason: object) -> Ending | None:
    """The meaning of a `finish_reason`, or of the reason for an incomplete response. None if it is unknown."""
    # Gemini joins two, as in `function_call_filter: MALFORMED_FUNCTION_CALL`.
    words = (word.strip() for word in str(reason).lower().split(":"))
    return next((_ENDINGS[word] for word in words if word in _ENDINGS), None)
