"""A caller's Messages request as Chat Completions, and the reply as a message. No I/O."""

from itertools import groupby
from typing import Any

from ng_core.jsontext import Json, as_text
from ng_core.protocol.apis.bodies import new_id, refusing_malformed, unsupported, without
from ng_core.protocol.apis.endings import Ending, ending_of_choice
from ng_core.protocol.apis.messages import CONTENT_BLOCKS, ThreadRefusal, tool_use_block
from ng_core.protocol.errors import bad_request
from ng_core.protocol.responses import text_of, without_nulls
from ng_core.protocol.usage import TokenCounts

_API = "Chat Completions"
# Clients send a thought back only if it has a signature.
SIGNATURE = "rollmesh"
_SAME_MEANING = ("model", "max_tokens", "temperature", "top_p", "top_k")
# They change no token.
_BOOKKEEPING = ("stream", "metadata", "service_tier", "cache_control", "inference_geo", "speed")
_TOOL_HINTS = {"type", "cache_control", "eager_input_streaming"}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_DEFAULT_EFFORT = "high"


def with_output_config(request: Json) -> Json:
    """`output_format` is the older name of `output_config.format`, which Inspect and litellm still send."""
    if "output_format" not in request:
        return request
    config = without_nulls(request.get("output_config") or {})
    if "format" in config:
        raise bad_request("give either 'output_format' or 'output_config.format'")
    return without(request, "output_format") | {"output_config": config | {"format": request["output_format"]}}


@refusing_malformed
def chat_request(request: Json) -> Json:
    """What has no equivalent is refused, never dropped."""
    if "thread" in request:
        raise ThreadRefusal
    chat: Json = {"messages": _messages(request)}
    for name, value in request.items():
        if name in ("messages", "system", *_BOOKKEEPING) or value == []:
            continue
        if name in _SAME_MEANING:
            chat[name] = value
        elif name == "stop_sequences":
            chat["stop"] = value
        elif name == "tools":
            chat[name] = [_tool(tool) for tool in value]
        elif name == "tool_choice":
            chat |= _tool_choice(value, has_tools=bool(request.get("tools")))
        elif name == "thinking":
            # The other types leave it to the model.
            chat |= {name: {"type": value["type"]}} if value["type"] in ("enabled", "disabled") else {}
        elif name == "output_config":
            chat |= _output_settings(without_nulls(value))
        elif name != "context_management" or any(edit.get("keep") != "all" for edit in value.get("edits") or ()):
            raise unsupported(f"'{name}'", _API)
    return chat


def thinking_display(request: Json) -> str | None:
    """`summarized` or `omitted`. None if thinking was not asked for: such a client takes the first block for text."""
    thinking = request.get("thinking") or {"type": "disabled"}
    return None if thinking["type"] == "disabled" else thinking.get("display") or "summarized"


def reply(completion: Json, request: Json) -> Json:
    choice = completion["choices"][0]
    message = choice["message"]
    content = message.get(CONTENT_BLOCKS) or _blocks(message, thinking_display(request))
    counts = TokenCounts.of(completion.get("usage"))
    return {
        "id": completion.get("id") or new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": completion.get("model") or request["model"],
        "content": content,
        **_ending(choice),
        "usage": {
            "input_tokens": counts.input - counts.cache_read - counts.cache_write,
            "cache_read_input_tokens": counts.cache_read,
            "cache_creation_input_tokens": counts.cache_write,
            "output_tokens": counts.output,
        },
    }


def _messages(request: Json) -> list[Json]:
    if request["messages"][-1]["role"] == "assistant":
        raise bad_request("the last message is the assistant's, and continuing a reply is not supported")
    messages = [{"role": "system", "content": _content(request["system"])}] if request.get("system") else []
    # In this API, messages of one role in a row are one turn.
    for role, turn in groupby(request["messages"], key=lambda message: message["role"]):
        blocks = [block for message in turn for block in _as_blocks(message["content"])]
        messages += [_assistant_message(blocks)] if role == "assistant" else _other_messages(role, blocks)
    return messages


def _as_blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _assistant_message(blocks: list[Json]) -> Json:
    for block in blocks:
        if block["type"] not in ("text", "thinking", "redacted_thinking", "tool_use"):
            raise unsupported(f"an assistant's block of type '{block['type']}'", _API)
    return chat_message(blocks)


def chat_message(blocks: list[Json]) -> Json:
    """An assistant's text, thoughts and calls."""
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    thoughts = [block["thinking"] for block in blocks if block["type"] == "thinking"]
    calls = [_tool_call(block) for block in blocks if block["type"] == "tool_use"]
    message: Json = {"role": "assistant", "content": text if text or not calls else None}
    if any(thoughts):
        message["reasoning_content"] = "\n\n".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return message


def _tool_call(block: Json) -> Json:
    function = {"name": block["name"], "arguments": as_text(block["input"])}
    return {"id": block["id"], "type": "function", "function": function}


def _other_messages(role: str, blocks: list[Json]) -> list[Json]:
    """Each tool result is a message of its own, and the rest follows them."""
    results = [_tool_result(block) for block in blocks if block["type"] == "tool_result"]
    rest = [block for block in blocks if block["type"] != "tool_result"]
    return [*results, {"role": role, "content": _content(rest)}] if rest or not results else results


def _tool_result(block: Json) -> Json:
    content = _content(block.get("content") or "")
    # A chat message has no such flag, so the text must say it.
    if block.get("is_error") and not text_of(content).lower().startswith("error"):
        content = f"Error: {content}" if isinstance(content, str) else [{"type": "text", "text": "Error: "}, *content]
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}


def _content(content: Any) -> str | list[Json]:
    parts = [_part(block) for block in _as_blocks(content)]
    if any(part["type"] != "text" for part in parts):
        return parts
    return "\n\n".join(part["text"] for part in parts)


def _part(block: Json) -> Json:
    if block["type"] == "text":
        return {"type": "text", "text": block["text"]}
    if block["type"] != "image":
        raise unsupported(f"a block of type '{block['type']}'", _API)
    source = block["source"]
    if source["type"] not in ("base64", "url"):
        raise unsupported(f"an image of type '{source['type']}'", _API)
    url = source["url"] if source["type"] == "url" else f"data:{source['media_type']};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": url}}


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise unsupported(f"a tool of type '{tool['type']}'", _API)
    function = {
        "name": tool["name"],
        "description": tool.get("description"),
        "parameters": tool["input_schema"],
        "strict": tool.get("strict"),
    }
    for name in tool.keys() - function.keys() - _TOOL_HINTS - {"input_schema"}:
        if tool[name]:
            raise unsupported(f"a tool's '{name}'", _API)
    return {"type": "function", "function": without_nulls(function)}


def _tool_choice(choice: Json, *, has_tools: bool) -> Json:
    kind = choice["type"]
    if kind == "tool":
        fields: Json = {"tool_choice": {"type": "function", "function": {"name": choice["name"]}}}
    elif kind in _TOOL_CHOICES:
        fields = {"tool_choice": _TOOL_CHOICES[kind]}
    else:
        raise unsupported(f"a tool_choice of type '{kind}'", _API)
    if choice.get("disable_parallel_tool_use"):
        fields["parallel_tool_calls"] = False
    # Endpoints refuse these fields on their own.
    return fields if has_tools or kind in ("tool", "any") else {}


def _output_settings(config: Json) -> Json:
    fields: Json = {}
    for name, value in config.items():
        if name == "effort":
            fields |= {} if value == _DEFAULT_EFFORT else {"reasoning_effort": value}
        elif name == "format" and value["type"] == "json_schema":
            schema = {"name": "output", "schema": value["schema"], "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        else:
            raise unsupported(f"this 'output_config.{name}'", _API)
    return fields


def _blocks(message: Json, display: str | None) -> list[Json]:
    blocks: list[Json] = []
    thought = message.get("reasoning_content") or message.get("reasoning")
    if thought and display:
        blocks.append({"type": "thinking", "thinking": "" if display == "omitted" else thought, "signature": SIGNATURE})
    calls = [call | {"id": call.get("id") or new_id("toolu")} for call in message.get("tool_calls") or ()]
    text = text_of(message.get("content")) or message.get("refusal") or ""
    # An empty reply has a block too, so that a client that reads it gives a low reward and not an exception.
    if text or not calls:
        blocks.append({"type": "text", "text": text})
    return blocks + [tool_use_block(call) for call in calls]


def _ending(choice: Json) -> Json:
    # vLLM's and SGLang's names for the stop string. Each may hold a token's id instead.
    stop = choice.get("stop_reason") or choice.get("matched_stop")
    if ending_of_choice(choice) is Ending.CUT:
        reason = "max_tokens"
    elif choice["message"].get("tool_calls"):
        reason = "tool_use"
    else:
        reason = "stop_sequence" if isinstance(stop, str) else "end_turn"
    return {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}
