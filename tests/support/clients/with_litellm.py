"""litellm, whose provider is the first part of a model's name."""

import json

import litellm

from tests.support.clients.weather import FUNCTION, QUESTION, REPORT_QUESTION, Report, get_weather


def complete(base_url, provider, **request):
    return litellm.completion(model=f"{provider}/policy", api_base=base_url, api_key="unused", **request)


def tools(base_url, provider, delivery):
    messages = [{"role": "user", "content": QUESTION}]
    request = {"messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
    while True:
        if delivery == "streamed":
            chunks = list(complete(base_url, provider, **request, stream=True))
            completion = litellm.stream_chunk_builder(chunks, messages=messages)
        else:
            completion = complete(base_url, provider, **request)
        message = completion.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": result})


def report(base_url, provider):
    messages = [{"role": "user", "content": REPORT_QUESTION}]
    completion = complete(base_url, provider, messages=messages, response_format=Report)
    return Report.model_validate_json(completion.choices[0].message.content)
