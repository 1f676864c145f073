"""A response with every field that the Open Responses specification requires. No I/O."""

import time

from ng_core.jsontext import Json

# The parameters that a response repeats, with the value of each that its request leaves out.
_REPEATED: Json = {
    "background": False,
    "frequency_penalty": 0,
    "instructions": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "metadata": {},
    "presence_penalty": 0,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "safety_identifier": None,
    "store": True,
    "temperature": 1,
    "top_logprobs": 0,
    "top_p": 1,
    "truncation": "disabled",
}
_FUNCTION_FIELDS = dict.fromkeys(("description", "parameters", "strict"))


def in_full(response: Json, request: Json) -> Json:
    """What a provider has said itself stays as it is."""
    reasoning = request.get("reasoning")
    missing = {name: request.get(name, default) for name, default in _REPEATED.items()} | {
        "completed_at": int(time.time()) if response.get("status") == "completed" else None,
        "error": None,
        "incomplete_details": None,
        "reasoning": reasoning and {"effort": reasoning.get("effort"), "summary": reasoning.get("summary")},
        "service_tier": "default",
        "text": _text_settings(request.get("text") or {}),
        "usage": None,
    }
    full = response | {name: value for name, value in missing.items() if name not in response}
    full["tools"] = [_with_all_fields(tool) for tool in response.get("tools", ())]
    if "previous_response_id" in request:  # A provider has been sent the whole conversation instead.
        full["previous_response_id"] = request["previous_response_id"]
    return full


def error_event(detail: Json, sequence_number: int) -> Json:
    """An error that breaks off a stream."""
    error = detail | {"code": detail["type"], "param": None}
    return {"type": "error", "sequence_number": sequence_number, "error": error}


def _with_all_fields(tool: Json) -> Json:
    return tool | (_FUNCTION_FIELDS | tool) if isinstance(tool, dict) and tool.get("type") == "function" else tool


def _text_settings(text: Json) -> Json:
    form = text.get("format") or {"type": "text"}
    if isinstance(form, dict) and form.get("type") == "json_schema":
        # The specification allows a reply only null for the schema.
        form = {"name": "", "description": None} | form | {"schema": None, "strict": bool(form.get("strict"))}
    return text | {"format": form}
