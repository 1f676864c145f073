"""ShareGPT's turns, `{"from": "human", "value": "..."}`, as chat messages."""

from typing import Any

from ng_core.jsontext import Json, loads

_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "assistant", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
}


def is_sharegpt(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(turn, dict) and "from" in turn and "role" not in turn for turn in value)


def as_messages(turns: list[Json]) -> list[Json]:
    return list(map(_message, turns))


def prompt_and_reply(turns: list[Json], system: Any) -> tuple[list[Json], Any]:
    """The messages before the assistant's last reply, and that reply's text if there is one."""
    messages = as_messages(turns)
    reply = None
    if messages[-1]["role"] == "assistant":
        reply = messages.pop().get("content")
    if not any(message["role"] == "user" for message in messages):
        raise ValueError("no prompt: the conversation has no turn from a human")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages, reply


def _message(turn: Json) -> Json:
    speaker = str(turn["from"])
    if speaker not in _ROLES:
        raise ValueError(f"a turn is from '{speaker[:50]}', which is none of {', '.join(_ROLES)}")
    value = turn.get("value")
    if speaker != "function_call":
        return {"role": _ROLES[speaker], "content": value}
    try:
        calls = loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"a function_call turn is not valid JSON: {error}") from None
    return {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}
