"""Why a reply ended, in the words of the providers and engines that we know. No I/O."""

from enum import Enum

from ng_core.jsontext import Json


class Ending(Enum):
    # The model ended its turn.
    OWN = "own"
    # It ran into a limit on tokens.
    CUT = "cut"
    # The provider withheld or broke off the reply.
    FILTERED = "filtered"


_CALLS = {"tool_calls", "tool_call", "tool_use", "function_call"}
# Gemini's words for a call that does not parse, or was not allowed. To ask again would hide the model's mistake.
_BAD_CALLS = {"malformed_function_call", "unexpected_tool_call"}
_REASONS = {
    Ending.OWN: {"stop", "end_turn", "stop_sequence", "eos", "eos_token", "complete", "completed"}
    | _CALLS
    | _BAD_CALLS,
    Ending.CUT: {"length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"},
    Ending.FILTERED: {"content_filter", "content_filtered", "guardrail_intervened", "refusal", "sensitive"}
    | {"safety", "recitation", "prohibited_content", "blocklist", "spii"},
}
_ENDINGS = {reason: ending for ending, reasons in _REASONS.items() for reason in reasons}


def ending_of(reason: object) -> Ending | None:
    """The meaning of a `finish_reason`, or of the reason for an incomplete response. None if it is unknown."""
    return next((_ENDINGS[word] for word in _words(reason) if word in _ENDINGS), None)


def ending_of_choice(choice: Json) -> Ending | None:
    """OpenRouter may say `stop` of any ending. The word of the provider behind it is in `native_finish_reason`."""
    native = ending_of(choice.get("native_finish_reason"))
    return native if native in (Ending.CUT, Ending.FILTERED) else ending_of(choice.get("finish_reason"))


def announces_calls(reason: object) -> bool:
    return not _CALLS.isdisjoint(_words(reason))


def reports_bad_call(reason: object) -> bool:
    return not _BAD_CALLS.isdisjoint(_words(reason))


def _words(reason: object) -> list[str]:
    # Gemini joins two, as in `function_call_filter: MALFORMED_FUNCTION_CALL`.
    return [word.strip() for word in str(reason).lower().split(":")]
