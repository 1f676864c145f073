"""Anthropic's own client against /v1/messages, on an engine and on models without tokens."""

import asyncio
import json
import re

import anthropic
import pytest
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.shared import ErrorResponse
from pydantic import TypeAdapter

from models_servers.messages_stream import MessagesStream
from ng_core.protocol.apis import from_messages
from ng_core.protocol.apis.bodies import chat_choice, completion
from tests.support.models import QUESTION, WINDOW, turn_ids
from tests.support.project import CALL_WEATHER, mesh, request
from tests.support.tracing import Traced, sampled
from tests.support.upstream import Upstream

ASK = [{"role": "user", "content": QUESTION}]
TOOLS = [{"name": "get_weather", "input_schema": {"type": "object"}}]
GREEDY = {"model": "any", "max_tokens": 100, "extra_body": {"temperature": 0}}
BROKEN_CALL = {"tool_calls": [{"name": "get_weather", "arguments": '{"city": '}]}
SCRIPTS = [{"when": "broken", "replies": [BROKEN_CALL, {"echo": True}]}, {"when": "silent", "replies": [""]}]


@pytest.fixture(scope="module")
def provider():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def running(module_project, tiny_model, provider):
    servers = {
        "exposed": {"responses_api_models": {"mock_model": {"host": "0.0.0.0", "scripts": SCRIPTS}}},
        "calling": {"responses_api_models": {"mock_model": {"replies": [CALL_WEATHER, "Cold."]}}},
        "hosted": {"responses_api_models": provider.model(api="chat")},
    }
    config = mesh({"transformers_model": {"model_name": str(tiny_model)}}, mesh_token="the-mesh-token", **servers)
    return module_project.start_mesh(config)


def client_of(url, key="the-mesh-token"):
    return anthropic.Anthropic(base_url=url.replace("0.0.0.0", "127.0.0.1"), api_key=key, max_retries=0)


@pytest.fixture
def traced(running):
    return Traced(running.url("model"))


def create(client, streamed, **fields):
    if not streamed:
        return Message.model_validate(client.messages.with_raw_response.create(**fields).http_response.json())
    with client.messages.stream(**fields) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize(("streamed", "suffix"), [(False, ""), (True, "/v1")])
def test_a_tool_conversation_is_one_sequence_of_the_sampled_tokens(traced, tokenizer, streamed, suffix):
    client = client_of(traced.base.removesuffix("/v1") + suffix, "unused")
    messages = list(ASK)
    endings = []
    while "end_turn" not in endings:
        counted = client.messages.count_tokens(model="any", messages=messages, tools=TOOLS).input_tokens
        reply = create(client, streamed, messages=messages, tools=TOOLS, **GREEDY)
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted
        endings.append(reply.stop_reason)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": f"cold in {block.input['city']}"}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    assert endings == ["tool_use", "tool_use", "end_turn"]
    assert [block.text for block in reply.content] == ["I see a rainbow."]
    assert [sampled(sequence) for sequence in traced.sequences()] == [turn_ids(tokenizer)]
    saved = request(f"{traced.url}?replies=true").json
    assert [message["role"] for message in saved["last_request"]["messages"]][-2:] == ["assistant", "tool"]
    assert saved["sampling"][0] == {"temperature": 0, "max_output_tokens": 100}


@pytest.mark.parametrize("streamed", [False, True])
def test_a_limit_and_a_stop_sequence_are_named(traced, streamed):
    client = client_of(traced.base)
    cut = create(client, streamed, messages=ASK, tools=TOOLS, **GREEDY | {"max_tokens": 3})
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 3)
    stopped = create(client, streamed, messages=ASK, tools=TOOLS, stop_sequences=["Oslo"], **GREEDY)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Oslo")
    assert stopped.content[0].text.endswith('{"city" :"')


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [*ASK, {"role": "assistant", "content": "It is"}]}, "continuing a reply"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "a block of type 'document'"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "lacks 'text'"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": 5}]}]}, "wrong shape"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [TOOLS[0] | {"defer_loading": True}]}, "defer_loading"),
        ({"container": "c"}, "'container'"),
        ({"messages": [{"role": "user", "content": "long " * WINDOW}]}, "^prompt is too long"),
    ],
)
def test_what_can_not_be_honoured_is_refused_in_anthropics_form(traced, fields, cause):
    for streamed in (False, True):
        with pytest.raises(anthropic.BadRequestError) as refusal:
            create(client_of(traced.base), streamed, **{"messages": ASK} | GREEDY | fields)
        error = ErrorResponse.model_validate(refusal.value.body).error
        assert error.type == "invalid_request_error"
        assert re.search(cause, error.message)
    assert traced.trace().last_error.type == error.code
    assert traced.trace().exchanges == []


@pytest.mark.parametrize("streamed", [False, True])
def test_the_tool_runner_goes_on_without_a_thread(running, streamed):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        return f"cold in {city}"

    traced = Traced(running.url("calling"))
    runner = client_of(traced.base).beta.messages.tool_runner(
        model="any", max_tokens=50, messages=ASK, tools=[get_weather], stream=streamed
    )
    assert runner.until_done().stop_reason == "end_turn"
    saved = request(f"{traced.url}?replies=true").json
    assert [message["role"] for message in saved["last_request"]["messages"]] == ["user", "assistant", "tool"]
    assert (saved["last_error"], saved["unanswered"]) == (None, None)


def test_a_schema_is_enforced_under_its_older_name_too(traced):
    form = {"type": "json_schema", "schema": {"enum": ["cold", "warm"]}}
    fields = {"model": "any", "max_tokens": 50, "messages": ASK, "extra_body": {"output_format": form}}
    client = client_of(traced.base)
    assert json.loads(client.messages.create(**fields).content[0].text) in ("cold", "warm")
    with pytest.raises(anthropic.BadRequestError, match="either"):
        client.messages.create(**fields, output_config={"format": form})


def test_a_refused_count_is_not_held_against_the_rollout(traced):
    with pytest.raises(anthropic.BadRequestError):
        client_of(traced.base).messages.count_tokens(model="any", messages=ASK, tools=[{"name": "no_schema"}])
    assert traced.trace().model_dump(include={"last_error", "unanswered"}) == {"last_error": None, "unanswered": None}


def test_the_mesh_token_is_taken_as_the_key(running):
    url = running.url("exposed")
    assert client_of(url).messages.create(messages=ASK, **GREEDY).content[0].text == QUESTION
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client_of(url, "wrong").messages.create(messages=ASK, **GREEDY)
    assert refusal.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("streamed", [False, True])
def test_the_models_mistakes_do_not_break_the_client(running, streamed):
    client = client_of(running.url("exposed"))
    silent = create(client, streamed, messages=[{"role": "user", "content": "silent"}], **GREEDY)
    assert [block.text for block in silent.content] == [""]
    messages = [{"role": "user", "content": "broken"}]
    [call] = create(client, streamed, messages=messages, tools=TOOLS, **GREEDY).content
    assert call.input == {"_raw": '{"city": '}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "no city", "is_error": True}
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert create(client, streamed, messages=messages, tools=TOOLS, **GREEDY).content[0].text == "Error: no city"


def test_an_openai_endpoint_gets_the_same_request_in_its_own_words(running, provider):
    client = client_of(running.url("hosted"))
    system = [
        {"type": "text", "text": "One."},
        {"type": "text", "text": "Two.", "cache_control": {"type": "ephemeral"}},
    ]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    reply = client.messages.create(
        model="any",
        max_tokens=50,
        system=system,
        messages=[{"role": "user", "content": [image]}, *ASK],
        tools=TOOLS,
        tool_choice={"type": "tool", "name": "get_weather", "disable_parallel_tool_use": True},
        thinking={"type": "adaptive"},
        output_config={"effort": "low"},
        metadata={"user_id": "u"},
    )
    assert (reply.content[0].input, reply.stop_reason, reply.usage.input_tokens) == ({"city": "Oslo"}, "tool_use", 100)
    parts = [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}},
        {"type": "text", "text": QUESTION},
    ]
    assert provider.seen[-1].body == {
        "model": "hosted",
        "max_tokens": 50,
        "messages": [{"role": "system", "content": "One.\n\nTwo."}, {"role": "user", "content": parts}],
        "tools": [{"type": "function", "function": {"name": "get_weather", "parameters": {"type": "object"}}}],
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
    }
    assert client.messages.count_tokens(model="any", messages=ASK).input_tokens == 100
    assert request(f"{running.url('hosted')}/usage").json["usage"]["input_tokens"] == 200


@pytest.mark.parametrize(
    ("thinking", "thoughts"),
    [(None, []), ({"type": "adaptive"}, ["Hm."]), ({"type": "enabled", "display": "omitted"}, [""])],
)
@pytest.mark.parametrize(
    "progress", [[], [("H", "")], [("H", ""), ("Hm.", ""), ("Hm.", "Su")], [("Hm.", "Sure."), ("Hm.", "Sure.")]]
)
def test_a_stream_adds_up_to_the_reply_whatever_had_been_sent(progress, thinking, thoughts):
    asked = {"model": "m", "thinking": thinking}
    choice = chat_choice(0, "Sure.", [("f", '{"n": 1}'), ("g", "")], cut=False)
    choice["message"]["reasoning_content"] = "Hm."
    reply = from_messages.reply(completion("r", "m", [choice], 7, 3), asked)
    events = []

    async def send_event(data):
        events.append(TypeAdapter(RawMessageStreamEvent).validate_python(json.loads(data.partition(b"data: ")[2])))

    async def stream():
        stream = MessagesStream(send_event, asked, "r")
        for reasoning, text in progress:
            await stream.advance(0, "reasoning", reasoning)
            await stream.advance(0, "text", text)
        await stream.finish(reply)

    asyncio.run(stream())
    whole = None
    buffers = {}
    for event in events:
        whole = accumulate_event(event=event, current_snapshot=whole, json_bufs=buffers)
    assert whole.model_dump(exclude_none=True) == Message.model_validate(reply).model_dump(exclude_none=True)
    assert [block.thinking for block in whole.content if block.type == "thinking"] == thoughts
    edges = [(event.type, event.index) for event in events if event.type.endswith(("block_start", "block_stop"))]
    assert edges == [(f"content_block_{edge}", at) for at in range(len(whole.content)) for edge in ("start", "stop")]
