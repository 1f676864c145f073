"""Chat Completions bodies, said in the Responses API. What has no equivalent is refused, never dropped."""

import time
from typing import Any

from ng_core.jsontext import Json, as_text
from ng_core.protocol.apis.bodies import (
    CALL_FIELDS,
    MESSAGE_FIELDS,
    RESPONSE_ITEMS,
    SHARED,
    TOKEN_FIELDS,
    new_id,
    refusing_malformed,
    unsupported,
    without,
)
from ng_core.protocol.apis.endings import Ending, ending_of_choice
from ng_core.protocol.picture_parts import has_pictures
from ng_core.protocol.responses import text_of, without_nulls
from ng_core.protocol.usage import TokenCounts

_API = "the Responses API"
_NO_EFFECT: Json = {"n": 1, "logprobs": False, "frequency_penalty": 0, "presence_penalty": 0, "stop": []}
_CUT_SHORT: dict[Ending | None, str] = {Ending.CUT: "max_output_tokens", Ending.FILTERED: "content_filter"}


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
    message = choice["message"]
    output: list[Json] = []
    if thought := message.get("reasoning_content") or message.get("reasoning"):
        output.append({"type": "reasoning", "id": new_id("rs"), "summary": [{"type": "summary_text", "text": thought}]})
    calls = [_output_call(call) for call in message.get("tool_calls") or ()]
    if (text := text_of(message.get("content")) or message.get("refusal") or "") or not calls:
        part: Json = {"type": "output_text", "text": text, "annotations": []}
        if choice.get("logprobs"):
            part["logprobs"] = choice["logprobs"].get("content")
        output.append(
            {"type": "message", "id": new_id("msg"), "role": "assistant", "status": "completed", "content": [part]}
        )
    output += calls
    output[-1] |= {name: message[name] for name in TOKEN_FIELDS if name in message}
    if further := _further_fields(message):
        output[0][MESSAGE_FIELDS] = further
    reason = _CUT_SHORT.get(ending_of_choice(choice))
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


def _output_call(call: Json) -> Json:
    further = without(without_nulls(call), "id", "type", "function")
    if in_function := without(without_nulls(call["function"]), "name", "arguments"):
        further["function"] = in_function
    return _call(call) | {"id": new_id("fc"), "status": "completed"} | ({CALL_FIELDS: further} if further else {})


def _further_fields(message: Json) -> Json:
    """What the items can't say of a message. If there is any, it includes the reasoning, under the name that it had."""
    further = without(without_nulls(message), "role", "tool_calls", "refusal", RESPONSE_ITEMS, *TOKEN_FIELDS)
    if isinstance(further.get("content"), str) and (further["content"] or not message.get("tool_calls")):
        del further["content"]
    if not further.get("annotations"):
        further.pop("annotations", None)
    return {} if further.keys() == {"reasoning_content"} and further["reasoning_content"] else further


def _says_the_same(items: list[Json], message: Json) -> bool:
    """Whether a message is still what was made from these items. Its caller may have edited it."""
    text = "".join(text_of(item["content"]) for item in items if item.get("type", "message") == "message")
    calls = [(item["name"], item["arguments"]) for item in items if item.get("type") == "function_call"]
    sent = [(call["function"]["name"], call["function"].get("arguments")) for call in message.get("tool_calls") or ()]
    return text == text_of(message.get("content")) and calls == sent


def _items(message: Json) -> list[Json]:
    if (items := message.get(RESPONSE_ITEMS)) and _says_the_same(items, message):
        return list(items)
    role = message["role"]
    content = message.get("content")
    keeps_parts = isinstance(content, list) and (role == "user" or has_pictures(content))
    content = [_part(part) for part in content or ()] if keeps_parts else text_of(content)
    if role == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}]
    calls = [_call(call) for call in message.get("tool_calls") or ()]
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
    counts = TokenCounts.of(usage)
    return {
        "input_tokens": counts.input,
        "input_tokens_details": {"cached_tokens": counts.cache_read, "cache_write_tokens": counts.cache_write},
        "output_tokens": counts.output,
        "output_tokens_details": {"reasoning_tokens": counts.reasoning},
        "total_tokens": counts.input + counts.output,
    }
