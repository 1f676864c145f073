"""Between the Responses API and Chat Completions."""

import openai
import pytest

from ng_core.protocol.apis import as_chat, as_responses
from ng_core.protocol.errors import MeshError
from tests.support.project import CALL_WEATHER, mesh

SCHEMA = {"type": "object", "properties": {}}
CALL = {"name": "f", "arguments": '{"a":  1}'}
RESPONSES = {
    "model": "m",
    "input": [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [
                {"type": "input_text", "text": "See:"},
                {"type": "input_image", "image_url": "data:,", "detail": "low"},
            ],
        },
        {"role": "assistant", "content": "Looking."},
        {"type": "function_call", "call_id": "c1", **CALL},
        {"type": "function_call", "call_id": "c2", **CALL},
        {"type": "function_call_output", "call_id": "c1", "output": "one"},
        {"type": "function_call_output", "call_id": "c2", "output": "two"},
    ],
    "tools": [{"type": "function", "name": "f", "parameters": SCHEMA, "strict": True}],
    "tool_choice": {"type": "function", "name": "f"},
    "max_output_tokens": 9,
    "temperature": 0.5,
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}},
}
CHAT = {
    "model": "m",
    "messages": [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "See:"},
                {"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}},
            ],
        },
        {
            "role": "assistant",
            "content": "Looking.",
            "tool_calls": [{"id": id, "type": "function", "function": CALL} for id in ("c1", "c2")],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "one"},
        {"role": "tool", "tool_call_id": "c2", "content": "two"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "max_tokens": 9,
    "temperature": 0.5,
    "reasoning_effort": "low",
    "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
}


def test_a_request_in_both_directions():
    assert as_chat.request(RESPONSES) == CHAT
    assert as_responses.request(CHAT) == RESPONSES


def test_instructions_and_the_developer_role_become_system_messages():
    chat = as_chat.request({"instructions": "a", "input": [{"role": "developer", "content": "b"}], "tools": []})
    assert chat == {"messages": [{"role": "system", "content": "a"}, {"role": "system", "content": "b"}]}


@pytest.mark.parametrize("finish", ["tool_calls", "length", "content_filter"])
def test_a_reply_in_both_directions(finish):
    choice = {"index": 0, "message": CHAT["messages"][2] | {"reasoning_content": "Hm."}, "finish_reason": finish}
    response = as_responses.reply({"choices": [choice]}, {"model": "m"})
    assert [item["type"] for item in response["output"]] == ["reasoning", "message", "function_call", "function_call"]
    assert as_chat.reply(response)["choices"] == [choice | {"logprobs": None}]


@pytest.mark.parametrize(
    ("translate", "body", "named"),
    [
        (as_chat.request, {"input": "a", "previous_response_id": "r"}, "previous_response_id"),
        (as_chat.request, {"input": "a", "tools": [{"type": "web_search"}]}, "web_search"),
        (as_responses.request, CHAT | {"n": 2}, "'n'"),
        (as_responses.request, {"messages": [{"role": "tool", "content": "a"}]}, "tool_call_id"),
    ],
)
def test_what_has_no_equivalent_is_refused(translate, body, named):
    with pytest.raises(MeshError, match=named):
        translate(body)


def test_the_official_client_works_on_both_apis(project, upstream):
    scripts = [{"when": "weather", "replies": [CALL_WEATHER]}]
    hosted = {"responses_api_models": upstream.model(api="responses")}
    running = project.start_mesh(mesh({"mock_model": {"replies": ["Cold."], "scripts": scripts}}, hosted=hosted))
    for key in ("hosted", "model"):
        client = openai.OpenAI(base_url=f"{running.url(key)}/v1", api_key="unused")
        assert client.responses.create(model="any", input="Hello").output_text == "Cold."
        reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hello"}])
        assert reply.choices[0].message.content == "Cold."
        with client.responses.stream(model="any", input="Hello") as stream:
            assert stream.get_final_response().output_text == "Cold."
        with client.chat.completions.stream(model="any", messages=[{"role": "user", "content": "Hello"}]) as stream:
            assert stream.get_final_completion().choices[0].message.content == "Cold."
    assert [model.id for model in client.models.list()] == ["mock"]
    assert client.responses.create(model="any", input="The weather?").output[0].name == "get_weather"
