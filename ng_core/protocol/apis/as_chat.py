"""Responses bodies, said in Chat Completions. What has no equivalent is refused, never dropped."""

from typing import Any

from ng_core.jsontext import Json
from ng_core.protocol.apis.bodies import (
    CALL_FIELDS,
    MESSAGE_FIELDS,
    RESPONSE_ITEMS,
    SHARED,
    TOKEN_FIELDS,
    refusing_malformed,
    unsupported,
)
from ng_core.protocol.responses import as_items, text_of

_API = "Chat Completions"
_LOGPROBS = "message.output_text.logprobs"
# Asks for reasoning in a form that can be sent back, which plain text is.
_ENCRYPTED_REASONING = "reasoning.encrypted_content"
_NO_EFFECT: Json = {"truncation": "disabled", "top_logprobs": 0, "tools": []}
# The fields of an item that a chat message holds, or that no endpoint asks to see again.
_TRANSLATED = {"type", "id", "status", "role", "content", "summary", "call_id", "name", "arguments"}
_TRANSLATED |= {MESSAGE_FIELDS, CALL_FIELDS, *TOKEN_FIELDS}


@refusing_malformed
def request(params: Json) -> Json:
    chat: Json = {"messages": _messages(params)}
    for name, value in params.items():
        if name in ("input", "instructions") or (name in _NO_EFFECT and value == _NO_EFFECT[name]):
            continue
        if name == "client_metadata":  # It only names the client's session.
            continue
        if name in SHARED or name in ("seed", "stop", "top_k"):
            chat[name] = value
        elif name == "max_output_tokens":
            chat["max_tokens"] = value
        elif name == "top_logprobs":
            chat |= {"logprobs": True, name: value}
        elif name == "include" and set(value) <= {_LOGPROBS, _ENCRYPTED_REASONING}:
            chat |= {"logprobs": True} if _LOGPROBS in value else {}
        elif name == "tools":
            chat[name] = [_nested(tool, "function") for tool in value]
        elif name == "tool_choice":
            chat[name] = value if isinstance(value, str) else _nested(value, "function")
        elif name == "reasoning" and not any(value[key] for key in value.keys() - {"effort"}):
            chat |= {"reasoning_effort": value["effort"]} if value.get("effort") else {}
        elif name == "text":
            chat |= {"verbosity": value["verbosity"]} if value.get("verbosity") else {}
            if (form := value.get("format")) and form["type"] != "text":
                chat["response_format"] = _nested(form, "json_schema") if form["type"] == "json_schema" else form
        else:
            raise unsupported(f"'{name}'", _API)
    if "tools" not in chat:  # Endpoints refuse these two on their own.
        chat.pop("parallel_tool_calls", None)
        if chat.get("tool_choice") in ("auto", "none"):
            del chat["tool_choice"]
    return chat


def reply(response: Json) -> Json:
    turn = _messages({"input": response["output"]}) or [{"role": "assistant", "content": ""}]
    message = turn[0] | {"content": "".join(text_of(part["content"]) for part in turn) or turn[0]["content"]}
    if calls := [call for part in turn for call in part.get("tool_calls", ())]:
        message["tool_calls"] = calls
    if any(item[name] for item in response["output"] for name in item.keys() - _TRANSLATED):
        message[RESPONSE_ITEMS] = response["output"]
    finish = "tool_calls" if calls else "stop"
    if response.get("status") == "incomplete":
        filtered = (response.get("incomplete_details") or {}).get("reason") == "content_filter"
        finish = "content_filter" if filtered else "length"
    usage = response.get("usage")
    return {
        "id": response["id"],
        "object": "chat.completion",
        "created": int(response["created_at"]),
        "model": response["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": finish, "logprobs": None}],
        "usage": usage
        and {
            "prompt_tokens": usage.get("input_tokens"),
            "completion_tokens": usage.get("output_tokens"),
            "total_tokens": usage.get("total_tokens"),
            "prompt_tokens_details": usage.get("input_tokens_details"),
            "completion_tokens_details": usage.get("output_tokens_details"),
        },
    }


def _nested(flat: Json, kind: str) -> Json:
    if flat["type"] != kind:
        raise unsupported(f"a tool of type '{flat['type']}'", _API)
    return {"type": kind, kind: {key: value for key, value in flat.items() if key != "type" and value is not None}}


def _messages(params: Json) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": params["instructions"]}] if params.get("instructions") else []
    # What a reasoning item adds to the message after it.
    further: Json = {}
    for item in as_items(params["input"]):
        kind = item.get("type") or "message"
        if kind == "reasoning":
            text = text_of(item.get("content")) or text_of(item.get("summary"))
            further = item.get(MESSAGE_FIELDS) or ({"reasoning_content": text} if text else {})
            continue
        if kind == "message":
            role = "system" if item["role"] == "developer" else item["role"]
            messages.append({"role": role, "content": _content(item["content"])})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            messages[-1].setdefault("tool_calls", []).append(_tool_call(item))
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])})
        else:
            raise unsupported(f"an item of type '{kind}'", _API)
        if messages[-1]["role"] == "assistant":
            messages[-1] |= further | (item.get(MESSAGE_FIELDS) or {})
            messages[-1] |= {name: item[name] for name in TOKEN_FIELDS if name in item}
        further = {}
    return messages


def _tool_call(item: Json) -> Json:
    further = item.get(CALL_FIELDS) or {}
    function = {"name": item["name"], "arguments": item["arguments"]} | further.get("function", {})
    return {"id": item["call_id"], "type": "function"} | further | {"function": function}


def _content(content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts = [_part(part) for part in content]
    return parts if any(part["type"] != "text" for part in parts) else text_of(parts)


def _part(part: Json) -> Json:
    if part["type"] in ("input_text", "output_text", "text", "refusal"):
        return {"type": "text", "text": text_of([part])}
    if part["type"] == "input_image" and part.get("image_url"):
        return {"type": "image_url", "image_url": {"url": part["image_url"], "detail": part.get("detail") or "auto"}}
    raise unsupported(f"content of type '{part['type']}'", _API)
