"""The Responses API against the Open Responses types, and its `previous_response_id`."""

import json

import openai
import pytest
from openresponses_types import types

from models_servers.earlier_responses import EarlierResponses
from tests.support.models import QUESTION, TOOLS, turn_ids
from tests.support.project import mesh, request
from tests.support.tracing import Traced, sampled
from tests.support.upstream import Upstream, chat_reply

FLAT_TOOLS = [{"type": "function", **TOOLS[0]["function"]}]
EVENTS = {
    member.value: model
    for name, model in vars(types).items()
    if name.endswith("StreamingEvent")
    for member in model.model_fields["type"].annotation
}
SCHEMA = {"type": "json_schema", "name": "n", "schema": {"type": "boolean"}}
BROKEN_LATE = """
    from models_servers.server import ModelServer

    class Breaking(ModelServer):
        async def chat(self, request, caller):
            await caller.stream.advance(0, "text", "So far")
            raise RuntimeError("a bug")
"""


@pytest.fixture(scope="module")
def provider():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def running(module_project, tiny_model, provider):
    module_project.write("breaking.py", BROKEN_LATE)
    others = {"hosted": provider.model(), "breaking": {"breaking": {"entrypoint": "breaking.py", "model_name": "m"}}}
    others["chatting"] = provider.model(api="chat")
    servers = {key: {"responses_api_models": block} for key, block in others.items()}
    return module_project.start_mesh(mesh({"transformers_model": {"model_name": str(tiny_model)}}, **servers))


def events_of(reply):
    data = [line.removeprefix("data: ") for line in reply.text.splitlines() if line.startswith("data: ")]
    events = [json.loads(text) for text in data if text != "[DONE]"]
    for number, event in enumerate(events):
        assert EVENTS[event["type"]].model_validate(event).sequence_number == number
    return events, data[-1]


@pytest.mark.parametrize(
    ("key", "fields"),
    [
        ("model", {"tools": FLAT_TOOLS, "temperature": 0}),
        ("model", {"max_output_tokens": 2, "instructions": "Be brief.", "top_logprobs": 2, "metadata": {"a": "b"}}),
        ("model", {"text": {"format": SCHEMA}}),
        ("chatting", {"reasoning": {"effort": "low"}, "tools": FLAT_TOOLS, "tool_choice": FLAT_TOOLS[0]}),
    ],
)
def test_replies_and_events_are_those_of_the_specification(running, provider, key, fields):
    def with_a_thought(seen):
        reply = chat_reply(seen.body)
        reply["choices"][0]["message"]["reasoning_content"] = "Hm."
        return 200, reply, {}

    provider.behave = with_a_thought
    url = f"{running.url(key)}/v1/responses"
    whole = request(url, {"input": QUESTION, **fields}).json
    types.ResponseResource.model_validate(whole)
    assert all(whole[name] == fields[name] for name in fields.keys() - {"tools", "text", "reasoning"})
    events, last = events_of(request(url, {"input": QUESTION, "stream": True, **fields}))
    assert (events[-1]["type"], last) == (f"response.{whole['status']}", "[DONE]")


def test_so_is_an_error_that_breaks_off_a_stream(running):
    events, _ = events_of(request(f"{running.url('breaking')}/v1/responses", {"input": "Hi", "stream": True}))
    assert (events[-1]["type"], events[-1]["error"]["code"]) == ("error", "internal_error")


@pytest.mark.parametrize("streamed", [False, True])
def test_previous_responses_make_one_sequence_of_the_sampled_tokens(running, tokenizer, streamed):
    traced = Traced(running.url("model"))
    fields = {"input": QUESTION}
    for city in ("Oslo", "Lima", None):
        reply = traced.client.responses.create(model="m", tools=FLAT_TOOLS, temperature=0, stream=streamed, **fields)
        reply = list(reply)[-1].response if streamed else reply
        assert reply.previous_response_id == fields.get("previous_response_id")
        if city:
            result = {"type": "function_call_output", "call_id": reply.output[0].call_id, "output": f"cold in {city}"}
            fields = {"input": [result], "previous_response_id": reply.id}
    assert reply.output_text == "I see a rainbow."
    assert [sampled(sequence) for sequence in traced.sequences()] == [turn_ids(tokenizer)]


def test_a_response_is_private_to_its_rollout(running):
    url = running.url("model")
    untraced = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    clients = [
        Traced(url).client,
        Traced(url).client,
        untraced,
        untraced.with_options(default_headers={"X-Rollout-Id": "r.1"}),
    ]
    ask = {"model": "m", "input": "Hi", "max_output_tokens": 1}
    for owner in clients:
        stored = owner.responses.create(**ask).id
        unstored = owner.responses.create(**ask, store=False).id
        owner.responses.create(**ask, previous_response_id=stored)
        for client, id in [(owner, unstored), *((other, stored) for other in clients if other is not owner)]:
            with pytest.raises(openai.BadRequestError, match="is not found"):
                client.responses.create(**ask, previous_response_id=id)


def test_only_outside_a_rollout_is_an_unknown_id_left_to_the_provider(running, provider):
    provider.behave = lambda seen: None
    body = {"input": "Hi", "previous_response_id": "resp_elsewhere"}
    assert request(f"{Traced(running.url('hosted')).base}/responses", body).status == 400
    assert request(f"{running.url('hosted')}/v1/responses", body).status == 200
    assert provider.seen[-1].body["previous_response_id"] == "resp_elsewhere"


def test_the_store_is_bounded_and_never_gives_part_of_a_conversation():
    store = EarlierResponses(max_bytes=5000)

    def add(id, previous=None):
        store.add("", {"input": "x" * 1000, "previous_response_id": previous}, {"id": id, "output": []})

    for id, previous in (("a", None), ("b", "a"), ("c", None)):
        add(id, previous)
    assert len(store.conversation("", "b")) == 2
    add("d")
    assert [store.conversation("", id) is None for id in "cab"] == [True, False, False]
    add("e", "b")
    add("f", "e")
    assert store.conversation("", "f") is None
    add("g", "g")
    assert store.conversation("", "g") is None


@pytest.mark.parametrize(("words", "is_held_against_it"), [("Please say 'hello, world'", False), (QUESTION, True)])
def test_inspects_refused_probe_does_not_fail_the_rollout(running, words, is_held_against_it):
    traced = Traced(running.url("model"))
    with pytest.raises(openai.BadRequestError):
        traced.client.responses.create(model="any", input=words, reasoning={"effort": "low", "summary": "auto"})
    trace = traced.trace()
    assert bool(trace.unanswered) == bool(trace.last_error) == is_held_against_it
