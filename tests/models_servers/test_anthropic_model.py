"""anthropic_model against a stand-in whose requests and replies are held to the types of Anthropic's own client."""

import json

import anthropic
import pytest
from anthropic.types import Message, MessageParam, ToolParam
from pydantic import TypeAdapter

from models_servers.anthropic_model.app import AnthropicConfig
from tests.support.project import mesh, request
from tests.support.upstream import Upstream

THOUGHT = {"type": "thinking", "thinking": "Look it up.", "signature": "c2lnbmVk"}
HIDDEN = {"type": "redacted_thinking", "data": "aGlkZGVu"}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "get_weather", "input": {"city": "Oslo"}}
USAGE = {"input_tokens": 10, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20, "output_tokens": 5}
TURN = TypeAdapter(MessageParam)
ASK = [{"role": "user", "content": "Hello"}]
PRICES = {"input": 1e6, "output": 2e6, "cached_input": 1e5, "cache_write": 3e6}


def text(words):
    return {"type": "text", "text": words}


def message(*content, stop_reason="end_turn", **fields):
    about = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-test-20260101", "usage": USAGE}
    return 200, about | {"content": list(content), "stop_reason": stop_reason, "stop_sequence": None} | fields, {}


def refusal(status, kind, words):
    return status, {"type": "error", "error": {"type": kind, "message": words}}, {}


def as_claude(seen):
    if seen.path == "/v1/models/claude-test":
        return 200, {"id": "claude-test-20260101", "type": "model", "max_tokens": 64000}, {}
    if seen.path == "/v1/messages/count_tokens":
        return 200, {"input_tokens": 42}, {}
    assert seen.path == "/v1/messages"
    for turn in seen.body["messages"]:
        list(TURN.validate_python(turn)["content"])
    TypeAdapter(list[ToolParam]).validate_python(seen.body.get("tools", []))
    calls = "tools" in seen.body and len(seen.body["messages"]) == 1
    reply = message(THOUGHT, HIDDEN, CALL, stop_reason="tool_use") if calls else message(text("Cold."))
    Message.model_validate(reply[1])
    return reply


@pytest.fixture(scope="module")
def provider():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture
def claude(provider):
    provider.behave = as_claude
    provider.seen.clear()
    return provider


@pytest.fixture(scope="module")
def running(module_project, provider):
    module_project.env |= {"ANTHROPIC_BASE_URL": provider.origin, "ANTHROPIC_API_KEY": "sk-ant-canary"}
    model = {"anthropic_model": {"model_name": "claude-test", "max_retries": 1, "prices": PRICES}}
    return module_project.start_mesh(mesh(model))


def chat(running, **fields):
    return request(f"{running.url('model')}/v1/chat/completions", {"messages": ASK, "max_tokens": 9} | fields)


def test_as_a_policy_its_signed_thoughts_go_back_as_they_came(module_project, running, claude):
    module_project.prompts(1)
    module_project.collect(via=running)
    module_project.assert_each_scored_once(1)
    first, second = (seen for seen in claude.seen if seen.path == "/v1/messages")
    assert (first.headers["x-api-key"], first.headers["anthropic-version"]) == ("sk-ant-canary", "2023-06-01")
    assert first.body["max_tokens"] == 64000
    _, turn, results = second.body["messages"]
    assert turn == {"role": "assistant", "content": [THOUGHT, HIDDEN, CALL]}
    assert [(block["type"], block["tool_use_id"]) for block in results["content"]] == [("tool_result", "toolu_1")]
    [row] = module_project.records()
    assert row["response"]["output"][0]["summary"][0]["text"] == "Look it up."
    assert module_project.metrics()["models"]["model"]["cost"] == pytest.approx(2 * (10 + 10 + 60 + 10))


def test_a_chat_request_in_its_words(running, claude):
    broken = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        *ASK,
        {"role": "assistant", "content": " "},
        {"role": "user", "content": [image]},
        {"role": "assistant", "content": "Edited.", "tool_calls": [broken], "anthropic_content": [THOUGHT, CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": ""},
    ]
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}
    tools = [{"type": "function", "function": {"name": "f", "strict": False}}]
    settings = {"stop": "END", "reasoning_effort": "low", "response_format": schema, "parallel_tool_calls": False}
    assert chat(running, messages=messages, tools=tools, tool_choice="required", **settings).status == 200
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    call = {"type": "tool_use", "id": "c1", "name": "f", "input": {"_raw": "{"}}
    assert claude.seen[-1].body == {
        "model": "claude-test",
        "max_tokens": 9,
        "system": [text("Be brief.")],
        "messages": [
            {"role": "user", "content": [text("Hello"), picture]},
            {"role": "assistant", "content": [text("Edited."), call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1"}]},
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object", "properties": {}}}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "stop_sequences": ["END"],
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"type": "object"}}},
    }


@pytest.mark.parametrize("field", [{"n": 2}, {"seed": 1}, {"response_format": {"type": "json_object"}}])
def test_what_the_api_lacks_is_refused_without_a_call(running, claude, field):
    reply = chat(running, **field)
    assert reply.status == 400
    assert next(iter(field)) in reply.json["error"]["message"]
    assert claude.seen == []


def test_anthropics_client_loses_nothing_on_the_way(running, claude):
    client = anthropic.Anthropic(base_url=running.url("model"), api_key="unused", max_retries=0)
    system = [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}]
    tools = [{"name": "get_weather", "input_schema": {"type": "object"}}]
    fields = {"model": "claude-test", "system": system, "messages": ASK, "tools": tools}
    fields["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    with client.messages.stream(max_tokens=2000, **fields) as stream:
        reply = stream.get_final_message()
    assert claude.seen[-1].body == fields | {"max_tokens": 2000}
    assert [block.model_dump(exclude_none=True) for block in reply.content] == [THOUGHT, HIDDEN, CALL]
    assert reply.usage.model_dump(exclude_none=True) == USAGE
    assert client.messages.count_tokens(**fields).input_tokens == 42
    assert claude.seen[-1].body == fields


@pytest.mark.parametrize(
    ("reply", "outcome", "calls"),
    [
        (message(), "stop", 1),
        (message(text("A"), stop_reason="stop_sequence", stop_sequence="END"), "stop", 1),
        (message(THOUGHT, stop_reason="max_tokens"), "length", 1),
        (message(text("A"), stop_reason="model_context_window_exceeded"), "length", 1),
        (message(text("A"), stop_reason="refusal"), "content_filter", 1),
        (message(text("A"), stop_reason="pause_turn"), "upstream_bad_reply", 2),
        (message(text("A"), stop_reason=None), "upstream_bad_reply", 2),
        (message(text("A"), stop_reason="tool_use"), "upstream_bad_reply", 2),
        (message({"type": "tool_use", "id": "t"}, stop_reason="tool_use"), "upstream_bad_reply", 2),
        (message(usage={"input_tokens": 0, "output_tokens": 0}), "upstream_bad_reply", 2),
        (refusal(529, "overloaded_error", "Overloaded"), "upstream_unavailable", 2),
        (refusal(400, "invalid_request_error", "prompt is too long: 9 tokens > 8"), "context_length_exceeded", 1),
        (refusal(402, "billing_error", "No credit"), "upstream_out_of_quota", 1),
        (refusal(404, "not_found_error", "model: claude-test"), "upstream_not_found", 1),
    ],
)
def test_only_the_models_own_endings_are_replies(running, claude, reply, outcome, calls):
    claude.behave = lambda seen: reply
    body = chat(running).json
    assert (body["error"]["type"] if "error" in body else body["choices"][0]["finish_reason"]) == outcome
    assert len(claude.seen) == calls


def test_a_wrong_key_is_named_but_not_shown(running, claude):
    claude.behave = lambda seen: refusal(401, "authentication_error", "invalid x-api-key sk-ant-canary")
    error = chat(running).json["error"]
    assert error["type"] == "upstream_unauthorized"
    assert "Check the model's api_key or ANTHROPIC_API_KEY" in error["message"]
    assert "canary" not in json.dumps(error)


@pytest.mark.parametrize(
    ("environment_url", "own_url", "has_key"),
    [
        (None, None, True),
        (None, "https://api.anthropic.com/v1/", True),
        (None, "http://elsewhere", False),
        ("http://gateway", None, True),
        ("http://gateway", "https://api.anthropic.com", False),
    ],
)
def test_a_key_goes_only_where_it_was_meant_to(project, monkeypatch, environment_url, own_url, has_key):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-canary")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", environment_url or "")
    found = AnthropicConfig.fallbacks({"base_url": own_url} if own_url else {}, {"policy_api_key": "openais"})
    assert found.get("api_key") == ("sk-ant-canary" if has_key else None)


def test_as_a_judge(project, claude):
    claude.behave = lambda seen: message(text("Yes."))
    project.write(
        "env.py",
        """
        from ng_core import Environment, EnvironmentConfig, ModelRef

        class Config(EnvironmentConfig):
            judge: ModelRef

        class Judged(Environment):
            config: Config

            async def verify(self, response):
                verdict = await self.ask_model(self.config.judge, {"input": "Is it right?"})
                return verdict.final_text == "Yes."
        """,
    )
    judge = {"anthropic_model": {"model": "claude-test", "base_url": f"{claude.origin}/v1", "max_new_tokens": 77}}
    environment = {"judged": {"entrypoint": "env.py", "judge": "judge"}}
    project.write("mesh.yaml", mesh({"mock_model": {}}, environment, judge={"responses_api_models": judge}))
    project.prompts(1)
    project.collect()
    project.assert_each_scored_once(1)
    assert [(seen.path, seen.body["max_tokens"]) for seen in claude.seen] == [("/v1/messages", 77)]
