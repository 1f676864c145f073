"""A chat request for an endpoint that speaks Anthropic's Messages API, and its reply as a completion. No I/O."""

import re
from itertools import takewhile
from typing import Any

from ng_core.jsontext import Json
from ng_core.protocol.apis.bodies import BOOKKEEPING, completion, new_id, refusing_malformed, unsupported
from ng_core.protocol.apis.endings import Ending, ending_of
from ng_core.protocol.apis.from_messages import chat_message
from ng_core.protocol.apis.messages import CONTENT_BLOCKS, tool_use_block
from ng_core.protocol.responses import text_of, without_nulls
from ng_core.protocol.usage import TokenCounts

_API = "Anthropic's Messages API"
_SYSTEM_ROLES = ("system", "developer")
_SAME_MEANING = ("model", "temperature", "top_p", "top_k", "thinking")
_NO_EFFECT: Json = {"n": 1, "logprobs": False, "frequency_penalty": 0, "presence_penalty": 0, "stop": [], "tools": []}
_NO_EFFECT |= {"response_format": {"type": "text"}}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.DOTALL)


@refusing_malformed
def request(chat: Json) -> Json:
    """What has no equivalent is refused, never dropped."""
    body = _conversation(chat["messages"]) | _tool_choice(chat)
    for name, value in chat.items():
        if name in ("messages", "tool_choice", "parallel_tool_calls", "stream", *BOOKKEEPING):
            continue
        if name in _NO_EFFECT and value == _NO_EFFECT[name]:
            continue
        if name in _SAME_MEANING:
            body[name] = value
        elif name in ("max_tokens", "max_completion_tokens"):
            body["max_tokens"] = value
        elif name == "stop":
            body["stop_sequences"] = [value] if isinstance(value, str) else value
        elif name == "tools":
            body[name] = [_tool(tool) for tool in value]
        elif name == "reasoning_effort" and value == "none":
            body["thinking"] = {"type": "disabled"}
        elif name == "reasoning_effort":
            body.setdefault("output_config", {})["effort"] = value
        elif name == "response_format" and value["type"] == "json_schema":
            output_format = {"type": "json_schema", "schema": value["json_schema"]["schema"]}
            body.setdefault("output_config", {})["format"] = output_format
        else:
            raise unsupported("a response_format without a schema" if name == "response_format" else f"'{name}'", _API)
    return body


def reply(message: Json, model: str) -> Json:
    blocks = message["content"]
    turn = chat_message(blocks)
    if any(block["type"] not in ("text", "tool_use") for block in blocks):
        turn[CONTENT_BLOCKS] = blocks
    if ending_of(message["stop_reason"]) is Ending.CUT:
        finish = "length"
    else:
        finish = "tool_calls" if "tool_calls" in turn else "stop"
    choice = {"index": 0, "message": turn, "finish_reason": finish, "logprobs": None}
    if message.get("stop_sequence"):
        choice["stop_reason"] = message["stop_sequence"]
    counts = TokenCounts.of(message["usage"])
    id = message.get("id") or new_id("msg")
    chat = completion(id, message.get("model") or model, [choice], counts.input, counts.output)
    chat["usage"] |= {
        "prompt_tokens_details": {"cached_tokens": counts.cache_read, "cache_write_tokens": counts.cache_write},
        "completion_tokens_details": {"reasoning_tokens": counts.reasoning},
    }
    return chat


def _conversation(messages: list[Json]) -> Json:
    leading = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))
    turns: list[Json] = []
    for message in messages[len(leading) :]:
        role, blocks = _turn(message)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks or role != "assistant":  # The API refuses an empty reply, even one of its own.
            turns.append({"role": role, "content": blocks})
    system = [block for message in leading for block in _blocks(message.get("content"))]
    return {"system": system, "messages": turns} if system else {"messages": turns}


def _turn(message: Json) -> tuple[str, list[Json]]:
    role = message["role"]
    if role == "assistant":
        return role, _assistant_blocks(message)
    blocks = _blocks(message.get("content"))
    if role == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
        return "user", [result | {"content": blocks} if blocks else result]
    return "system" if role in _SYSTEM_ROLES else role, blocks


def _assistant_blocks(message: Json) -> list[Json]:
    calls = [tool_use_block(call) for call in message.get("tool_calls") or ()]
    if original := message.get(CONTENT_BLOCKS):
        made = chat_message(original)
        # Its caller may have edited it.
        same_text = text_of(made["content"]) == text_of(message.get("content"))
        if same_text and list(map(tool_use_block, made.get("tool_calls", ()))) == calls:
            return list(original)
    return _blocks(text_of(message.get("content"))) + calls


def _blocks(content: Any) -> list[Json]:
    """The API refuses a block of text that is blank."""
    parts = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    return [_block(part) for part in parts if part["type"] != "text" or part["text"].strip()]


def _block(part: Json) -> Json:
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    if part["type"] != "image_url":
        raise unsupported(f"content of type '{part['type']}'", _API)
    url = part["image_url"]["url"]
    if inline := _DATA_URL.fullmatch(url):
        return {"type": "image", "source": {"type": "base64", "media_type": inline[1], "data": inline[2]}}
    return {"type": "image", "source": {"type": "url", "url": url}}


def _tool(tool: Json) -> Json:
    if tool["type"] != "function":
        raise unsupported(f"a tool of type '{tool['type']}'", _API)
    function = tool["function"]
    fields = {
        "name": function["name"],
        "description": function.get("description") or None,
        "input_schema": {"type": "object"} | (function.get("parameters") or {"properties": {}}),
        "strict": function.get("strict") or None,
    }
    return without_nulls(fields)


def _tool_choice(chat: Json) -> Json:
    given = chat.get("tool_choice", "auto")
    if not isinstance(given, str):
        choice: Json = {"type": "tool", "name": given["function"]["name"]}
    elif given in _TOOL_CHOICES:
        choice = {"type": _TOOL_CHOICES[given]}
    else:
        raise unsupported(f"the tool_choice '{given}'", _API)
    if not chat.get("tools") and given in ("auto", "none"):
        return {}
    if chat.get("parallel_tool_calls") is False and given != "none":
        choice["disable_parallel_tool_use"] = True
    return {} if choice == {"type": "auto"} else {"tool_choice": choice}
