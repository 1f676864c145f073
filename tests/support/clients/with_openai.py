"""OpenAI's SDK, through both of its APIs."""

import json

import openai

from tests.support.clients.weather import FUNCTION, QUESTION, REPORT_QUESTION, Report, get_weather


def client_of(base_url):
    return openai.OpenAI(base_url=base_url, api_key="unused")


def chat_tools(base_url, delivery):
    completions = client_of(base_url).chat.completions
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": FUNCTION}]
    while True:
        if delivery == "streamed":
            with completions.stream(model="policy", messages=messages, tools=tools) as stream:
                completion = stream.get_final_completion()
        else:
            completion = completions.create(model="policy", messages=messages, tools=tools)
        message = completion.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def chat_report(base_url):
    messages = [{"role": "user", "content": REPORT_QUESTION}]
    completion = client_of(base_url).chat.completions.parse(model="policy", messages=messages, response_format=Report)
    return completion.choices[0].message.parsed


def responses_tools(base_url, delivery):
    responses = client_of(base_url).responses
    items = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", **FUNCTION}]
    while True:
        if delivery == "streamed":
            with responses.stream(model="policy", input=items, tools=tools) as stream:
                response = stream.get_final_response()
        else:
            response = responses.create(model="policy", input=items, tools=tools)
        if not (results := _results_for(response)):
            return response.output_text
        items += response.output + results


def responses_tools_by_id(base_url):
    responses = client_of(base_url).responses
    tools = [{"type": "function", **FUNCTION}]
    response = responses.create(model="policy", input=QUESTION, tools=tools)
    while results := _results_for(response):
        response = responses.create(model="policy", input=results, tools=tools, previous_response_id=response.id)
    return response.output_text


def responses_report(base_url):
    return client_of(base_url).responses.parse(model="policy", input=REPORT_QUESTION, text_format=Report).output_parsed


def _results_for(response):
    return [
        {"type": "function_call_output", "call_id": item.call_id, "output": get_weather(**json.loads(item.arguments))}
        for item in response.output
        if item.type == "function_call"
    ]
