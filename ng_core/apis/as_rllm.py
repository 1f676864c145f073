"""rLLM's `/v1/model_response`, in terms of Chat Completions."""

import contextlib
from typing import Any

from pydantic import Field

from ng_core.apis.bodies import ChatMessage
from ng_core.jsontext import Json, loads
from ng_core.wire import Body, text_of, without_nulls


class ModelRequest(Body):
    """rLLM's model call, which answers with token ids."""

    messages: list[ChatMessage] = Field(min_length=1)
    extra_params: Json | None = None


def chat_request(request: Json) -> Json:
    own = {name: value for name, value in request.items() if name not in ("application_id", "extra_params")}
    messages = [without_nulls(message) for message in request["messages"]]
    return without_nulls(request.get("extra_params", {})) | own | {"messages": messages}


def reply(completion: Json) -> Json:
    choice, usage = completion["choices"][0], completion.get("usage") or {}
    message = choice["message"]
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    output = {
        "text": message.get("generation_text", text_of(message.get("content"))),
        "content": text_of(message.get("content")),
        "reasoning": message.get("reasoning_content") or "",
        "tool_calls": [{"name": call["name"], "arguments": _parsed(call.get("arguments"))} for call in calls],
        "prompt_ids": message.get("prompt_token_ids"),
        "completion_ids": message.get("generation_token_ids"),
        "multi_modal_inputs": None,
        "logprobs": message.get("generation_log_probs"),
        "prompt_logprobs": None,
        "prompt_length": usage.get("prompt_tokens") or 0,
        "completion_length": usage.get("completion_tokens") or 0,
        "finish_reason": choice.get("finish_reason"),
    }
    return {"model_output": output, "usage": completion.get("usage")}


def _parsed(arguments: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError):
        return loads(arguments)
    return arguments
