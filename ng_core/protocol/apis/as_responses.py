"""Chat Completions bodies, said in the Responses API. What has no equivalent is refused, never dropped."""

import time
from typing import Any

from ng_core.jsontext import Json, as_text
from ng_core.protocol.apis.bodies import SHARED, TOKEN_FIELDS, new_id, refusing_malformed, unsupported
from ng_core.protocol.wire import text_of

_API = "the Responses API"
_NO_EFFECT: Json = {"n": 1, "logprobs": False, "frequency_penalty": 0, "presence_penalty": 0, "stop": []}
_CUT_SHORT = {"length": "max_output_tokens", "content_filter": "content_filter"}


@refusing_malformed
def request(chat: Json) -> Json:
    params: Json = {}
    for name, value in chat.items():
        if name in _NO_EFFECT and value == _NO_EFFECT[name]:
            continue
        if name in SHARED:
            params[name] = value
        elif name == "messages":
            params["input"] = [item for message in value for item in _items(message)]
        elif name in ("max_tokens", "max_completion_tokens"):
            params["max_output_tokens"] = value
        elif name == "tools":
            # Tools are strict by default in one API only.
            params[name] = [{"strict": False} | _flat(tool) for tool in value]
        elif name == "tool_choice":
            params[name] = value if isinstance(value, str) else _flat(value)
        elif name == "reasoning_effort":
            params["reasoning"] = {"effort": value}
        elif name == "response_format":
            params.setdefault("text", {})["format"] = _flat(value)
        elif name == "verbosity":
            params.setdefault("text", {})[name] = value
        else:
            raise unsupported(f"'{name}'", _API)
    return params


def reply(completion: Json, params: Json) -> Json:
    choice = completion["choices"][0]
    message, output = choice["message"], []
    if thought := message.get("reasoning_content") or message.get("reasoning"):
        output.append({"type": "reasoning", "id": new_id("rs"), "summary": [{"type": "summary_text", "text": thought}]})
    calls = [_call(call) | {"id": new_id("fc"), "status": "completed"} for call in message.get("tool_calls") or ()]
    if (text := text_of(message.get("content")) or message.get("refusal") or "") or not calls:
        part: Json = {"type": "output_text", "text": text, "annotations": []}
        if choice.get("logprobs"):
            part["logprobs"] = choice["logprobs"].get("content")
        output.append(
            {"type": "message", "id": new_id("msg"), "role": "assistant", "status": "completed", "content": [part]}
        )
    output += calls
    output[-1] |= {name: message[name] for name in TOKEN_FIELDS if name in message}
    reason = _CUT_SHORT.get(choice.get("finish_reason"))
    response = {
        "id": completion.get("id"),
        "model": completion.get("model"),
        "status": "incomplete" if reason else "completed",
        "incomplete_details": {"reason": reason} if reason else None,
        "output": output,
        "usage": _usage(completion.get("usage")),
    }
    return with_required_fields(response, params)


def with_required_fields(response: Json, params: Json) -> Json:
    """Fill in what OpenAI's client and NeMo Gym's verifiers insist on and small servers leave out."""
    defaults = {
        "object": "response",
        "created_at": int(time.time()),
        "model": params["model"],
        "parallel_tool_calls": params.get("parallel_tool_calls", True),
        "tool_choice": params.get("tool_choice", "auto"),
        "tools": params.get("tools", []),
    }
    response |= {name: value for name, value in defaults.items() if response.get(name) is None}
    response["id"] = response.get("id") or new_id("resp")
    return response


def _flat(nested: Json) -> Json:
    return {"type": nested["type"], **nested.get(nested["type"], {})}


def _call(call: Json) -> Json:
    arguments = call["function"].get("arguments") or "{}"
    return {
        "type": "function_call",
        "call_id": call.get("id") or new_id("call"),
        "name": call["function"]["name"],
        # Some servers send an object where the API has a string.
        "arguments": as_text(arguments),
    }


def _items(message: Json) -> list[Json]:
    role, content = message["role"], message.get("content")
    if role == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": text_of(content)}]
    calls = [_call(call) for call in message.get("tool_calls") or ()]
    content = [_part(part) for part in content] if role == "user" and isinstance(content, list) else text_of(content)
    return [{"role": role, "content": content}, *calls] if content or not calls else calls


def _part(part: Json) -> Json:
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    if part["type"] == "image_url":
        image = part["image_url"]
        return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail") or "auto"}
    raise unsupported(f"content of type '{part['type']}'", _API)


def _usage(usage: Any) -> Json | None:
    if not isinstance(usage, dict):
        return None
    read, written = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    thought = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": thought},
        "total_tokens": read + written,
    }
