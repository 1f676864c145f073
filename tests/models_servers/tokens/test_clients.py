"""OpenAI's client, its agents SDK, rLLM and NeMo Gym against the token layer, and what their traces hold."""

import asyncio

import openai
import pytest

from models_servers.tokens.engine import Token
from models_servers.tokens.sampling import chat_logprobs
from ng_core.protocol.headers import ROLLOUT_SEED
from tests.support.models import QUESTION, TOOLS, TURNS, turn_ids
from tests.support.project import gauge, mesh, request, wait_for
from tests.support.tracing import Traced, sampled

ASK = [{"role": "user", "content": QUESTION}]
FLAT_TOOLS = [{"type": "function", **TOOLS[0]["function"]}]
TOKEN = {"Authorization": "Bearer the-mesh-token"}
LONG_RESULT = """
    from ng_core import Environment, tool

    class Wordy(Environment):
        @tool
        def get_weather(self, city: str): return "cold " * 400
        def verify(self, response): return 0.5
"""


@pytest.fixture(scope="module")
def running(module_project, tiny_model):
    module_project.write("env.py", LONG_RESULT)
    model = {"transformers_model": {"model_name": str(tiny_model), "return_token_id_information": True}}
    exposed = {"responses_api_models": {"mock_model": {"host": "0.0.0.0", "trace_lease": 3}}}
    config = mesh(model, {"wordy": {"entrypoint": "env.py"}}, exposed=exposed, mesh_token="the-mesh-token")
    return module_project.start_mesh(config, "+log_level=debug")


@pytest.fixture
def traced(running):
    return Traced(running.url("model"))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk(traced, tokenizer, api, streamed):
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        return f"cold in {city}"

    # The tiny model knows the tool by this schema.
    get_weather.params_json_schema = {"type": "object"}

    async def run():
        async with openai.AsyncOpenAI(base_url=traced.base, api_key="unused") as client:
            model, settings = getattr(agents, api)("any", client), agents.ModelSettings(temperature=0)
            agent = agents.Agent(name="weather", model=model, tools=[get_weather], model_settings=settings)
            if not streamed:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == "I see a rainbow."
    assert [sampled(sequence) for sequence in traced.sequences()] == [turn_ids(tokenizer)]


def test_streamed_replies_arrive_in_pieces_and_equal_whole_ones(traced):
    client, same = traced.client, {"model": "any", "temperature": 1.5, "extra_body": {"seed": 3}}
    whole = client.responses.create(input="Hi", max_output_tokens=12, include=["message.output_text.logprobs"], **same)
    assert len(whole.output[0].content[0].logprobs) == whole.usage.output_tokens
    with client.responses.stream(input="Hi", max_output_tokens=12, **same) as stream:
        events = list(stream)
    pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert len(pieces) > 3
    assert "".join(pieces) == whole.output_text == events[-1].response.output_text

    for create, body in (
        (client.chat.completions.create, {"messages": ASK}),
        (client.completions.create, {"prompt": "a"}),
    ):
        whole = create(**body, **same, max_tokens=12, n=2)
        *chunks, last = create(**body, **same, max_tokens=12, n=2, stream=True, stream_options={"include_usage": True})
        cache_use = {"prompt_tokens_details"}
        assert last.usage.model_dump(exclude=cache_use) == whole.usage.model_dump(exclude=cache_use)
        # The second request finds the first one's prompt, but for the token that gives the first logits.
        assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1
        for choice in whole.choices:
            own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
            if "prompt" in body:
                assert "".join(part.text for part in own) == choice.text
            else:
                assert "".join(part.delta.content or "" for part in own) == choice.message.content
            assert own[-1].finish_reason == choice.finish_reason
    assert len(traced.trace().exchanges) == 10


def test_what_an_engine_can_not_honour_is_a_clear_error_also_when_streaming(traced):
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "array", "uniqueItems": True}}}
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    for streamed in (False, True):
        with pytest.raises(openai.BadRequestError, match=r"can't be enforced.*uniqueItems"):
            traced.chat(ASK, response_format=schema, stream=streamed)
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            traced.chat(ASK, tool_choice="required", stream=streamed)
        with pytest.raises(openai.BadRequestError, match="text only"):
            traced.chat(image, stream=streamed)
    for wrong in ({"top_logprobs": 3}, {"stream": "false"}, {"tools": [{"function": 5}]}):
        assert request(f"{traced.base}/chat/completions", {"messages": ASK, **wrong}).status == 400
    assert traced.trace().model_dump(include={"exchanges", "fault"}) == {"exchanges": [], "fault": None}


def test_an_agents_own_message_carries_no_loss_and_an_edit_starts_a_new_sequence(traced, tokenizer):
    first = traced.chat(ASK, max_tokens=5).choices[0].message.content
    messages = [*ASK, {"role": "assistant", "content": first}, *ASK, {"role": "assistant", "content": "Mine."}, *ASK]
    traced.chat(messages, max_tokens=5)
    traced.chat([*ASK, {"role": "assistant", "content": first + " edited"}, *ASK], max_tokens=5)
    extended, edited = traced.sequences()
    assert [len(extended.turns), len(edited.turns)] == [2, 1]
    context = [id for id, mask in zip(extended.ids, extended.loss_mask, strict=True) if not mask]
    assert "Mine." in tokenizer.decode(context)


def test_nemo_gyms_token_fields_extend_each_other_without_a_trace(running, tokenizer):
    items, before = list(ASK), []
    for city, expected in zip(("Oslo", "Lima", ""), turn_ids(tokenizer), strict=True):
        reply = request(f"{running.url('model')}/v1/responses", {"input": items, "tools": FLAT_TOOLS, "temperature": 0})
        last = reply.json["output"][-1]
        assert last["prompt_token_ids"][: len(before)] == before
        assert last["generation_token_ids"] == expected
        assert len(last["generation_log_probs"]) == len(expected)
        before = last["prompt_token_ids"] + expected
        items += [last, {"type": "function_call_output", "call_id": last.get("call_id"), "output": f"cold in {city}"}]
    edited = {
        "input": [{"role": "user", "content": "BANANA"}, *items[1:3]],
        "tools": FLAT_TOOLS,
        "max_output_tokens": 1,
    }
    last = request(f"{running.url('model')}/v1/responses", edited).json["output"][-1]
    assert "BANANA" in tokenizer.decode(last["prompt_token_ids"])


def test_a_seeded_rollout_draws_anew_in_each_call_and_the_same_when_it_is_repeated(running):
    def texts(rollout):
        body, headers = {"prompt": "a", "temperature": 5, "max_tokens": 4}, {"X-Rollout-Id": rollout, ROLLOUT_SEED: "1"}
        replies = (request(f"{running.url('model')}/v1/completions", body, headers) for _ in range(3))
        return [reply.json["choices"][0]["text"] for reply in replies]

    first = texts("run.a")
    assert (len(set(first)), texts("run.b")) == (3, first)


def test_log_prob_bytes_rebuild_characters_that_span_tokens(tokenizer):
    tokens = [Token(id, -1, 0, ()) for id in tokenizer.encode("你好 😀")]
    assert (
        b"".join(bytes(entry["bytes"]) for entry in chat_logprobs(tokens, tokenizer)["content"]) == "你好 😀".encode()
    )


def test_rllms_model_response(traced, tokenizer):
    body = {"messages": ASK, "temperature": 0, "stop": None, "application_id": "a", "extra_params": {"tools": TOOLS}}
    output = request(f"{traced.base}/model_response", body).json["model_output"]
    [exchange] = traced.trace().exchanges
    assert output == {
        "text": TURNS[0][0],
        "content": "",
        "reasoning": "",
        "tool_calls": [{"name": "get_weather", "arguments": {"city": "Oslo"}}],
        "prompt_ids": exchange.added_ids,
        "completion_ids": turn_ids(tokenizer)[0],
        "multi_modal_inputs": None,
        "logprobs": exchange.logprobs,
        "prompt_logprobs": None,
        "prompt_length": len(exchange.added_ids),
        "completion_length": len(exchange.sampled_ids),
        "finish_reason": "tool_calls",
    }


def test_a_tool_result_that_fills_the_context_ends_the_episode_with_its_earlier_turns(running, tokenizer):
    row = {"responses_create_params": {"input": QUESTION, "temperature": 0, "tools": FLAT_TOOLS}}
    open_before = gauge(running.url("model"), "traces_open")
    reply = request(f"{running.url('agent')}/run?episode=true", row).json
    [sequence] = reply["episode"]["trajectories"][0]["payload"]["sequences"]
    assert (reply["termination"], reply["reward"]) == ("context_length", 0.5)
    assert sequence["ids"][sequence["turns"][0]["start"] :] == turn_ids(tokenizer)[0]
    assert gauge(running.url("model"), "traces_open") == open_before


def test_a_signed_url_needs_no_token_and_works_only_while_its_trace_is_open(running):
    url = running.url("exposed")
    assert request(f"{url}/rollouts/a", method="PUT").status == 401
    traced, body = Traced(url, TOKEN), {"input": "a"}
    assert request(f"{traced.base}/responses", body).status == 200
    assert request(traced.url).status == 401
    assert request(traced.base.replace("~", "~0") + "/responses", body).status == 401
    signature = traced.base.partition("~")[2].removesuffix("/v1")
    assert signature not in request(f"{url}/metrics", headers=TOKEN).text + running.output
    assert [request(traced.url, headers=TOKEN, method="DELETE").status for _ in range(2)] == [200, 200]
    assert request(f"{traced.base}/responses", body).json["error"]["type"] == "state_lost"
    assert request(traced.url, headers=TOKEN | {"X-Rollout-Session": "open"}, method="PUT").status == 410
    Traced(url, TOKEN)
    wait_for(lambda: "ng_traces_open 0" in request(f"{url}/metrics", headers=TOKEN).text)


def test_requests_join_a_running_batch_share_a_prefill_and_leave_when_their_caller_does(running, traced):
    url = running.url("model")
    endless = {"model": "any", "prompt": [7] * 40, "max_tokens": 450, "temperature": 100, "stream": True, "seed": 0}
    prefilled = gauge(url, "prefilled_tokens")
    with (
        traced.client.completions.create(**endless, n=8) as first,
        traced.client.completions.create(**endless) as second,
    ):
        next(first), next(second)
        assert gauge(url, "batch_size") == 9
        # A request that comes after the step which read its prompt computes only that prompt's last token again.
        assert 40 <= gauge(url, "prefilled_tokens") - prefilled <= 40 + 8
    wait_for(lambda: gauge(url, "batch_size") == 0)
    assert traced.trace().exchanges == []


def test_an_echos_offsets_count_whole_characters(traced):
    [choice] = traced.client.completions.create(
        model="m", prompt="天气 ok", echo=True, logprobs=0, max_tokens=0
    ).choices
    assert (choice.logprobs.tokens[-1], choice.logprobs.text_offset[-1]) == (" ok", 2)
    assert traced.trace().exchanges == []
