"""A rollout as text for a judge: all that the model read and wrote, and nothing of its score. No I/O."""

import textwrap
from collections.abc import Iterator
from typing import Any

from ng_core.jsontext import Json, as_text
from ng_core.protocol.responses import as_items, text_of
from rollmesh.results.rows import at

# What a rollout says is indented, so that it can't pass for the heading of another turn.
_INDENT = "    "


def transcript_of(record: Json) -> str:
    request = record["responses_create_params"]
    response = record["response"]
    turns = _conversation(request, response["output"])
    # Code that writes its own prompts shows its tools' results only in its calls.
    if isinstance(last_call := response.get("last_call"), dict):
        turns.append("The agent's own code wrote the prompts. This is the conversation of its last call to the model.")
        turns += _conversation(last_call, last_call.get("output") or [])
    return "\n\n".join(turns)


def _conversation(request: Json, output: list[Json]) -> list[str]:
    turns = [("system", text_of(request.get("instructions")))]
    for item in [*as_items(request.get("messages") or request.get("input") or request.get("prompt") or []), *output]:
        turns += _turns_in(item)
    return [f"{heading}:\n{textwrap.indent(text, _INDENT)}" for heading, text in turns if text]


def _turns_in(item: Any) -> Iterator[tuple[str, str]]:
    kind = at(item, "type")
    role = at(item, "role")
    if kind == "function_call":
        yield _call(item)
    elif kind == "function_call_output" or role == "tool":
        yield "tool result", _text(item.get("output", item.get("content")))
    elif kind == "reasoning":
        yield "assistant's reasoning", text_of(item.get("content")) or text_of(item.get("summary"))
    elif role in ("system", "developer", "user", "assistant"):
        yield "assistant's reasoning", text_of(item.get("reasoning_content"))
        yield role, _text(item.get("content"))
        yield from (_call(at(call, "function") or {}) for call in item.get("tool_calls") or ())
    else:
        yield "other item", as_text(item)


def _call(function: Json) -> tuple[str, str]:
    return "assistant's tool call", f"{function.get('name')}({as_text(function.get('arguments', ''))})"


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return "" if content is None else as_text(content)
    return "\n".join(_part(part) for part in content)


def _part(part: Any) -> str:
    """The data of a picture or a file would only fill the judge's context."""
    kind = str(at(part, "type"))
    if any(word in kind for word in ("image", "audio", "file")):
        return f"[{kind}, not shown]"
    return text_of([part]) if kind.endswith(("text", "refusal")) else as_text(part)
