"""Whole conversations with a token model whose family is recognised from its template."""

import asyncio
import json
from dataclasses import replace

import pytest

from models_servers.server import Caller
from models_servers.tokens.families.known import FAMILIES
from ng_core.protocol.errors import MeshError, UsageError
from ng_core.protocol.rollout import Rollout
from tests.support.families import (
    ANSWER,
    FORMATS,
    HERMES_CALL,
    HERMES_CALLS,
    THOUGHT,
    TOOLS,
    Conversation,
    Format,
    arguments_of,
    chatml,
    each_call,
    tokenizer_for,
)
from tests.support.training import lines

each_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
ODD_CALLS = Format("", chatml(each_call("[call NAME JSON]")), '[call get_weather {"city": "CITY"}]<|im_end|>')
ODD_THOUGHTS = Format("", chatml(HERMES_CALLS, thought="(muse)THOUGHT(done)"), HERMES_CALL)


@pytest.fixture
def start(tmp_path):
    return lambda form, **settings: Conversation(tmp_path, tokenizer_for(form), **settings)


@each_format
def test_two_calls_a_thought_and_an_answer(start, form):
    talk = start(form)
    talk.messages[:0] = [{"role": "system", "content": "Be brief."}, {"role": "developer", "content": "Be kind."}]
    first, second, answer, last = map(talk.reply, form.script())
    assert talk.model.template.family is FAMILIES[form.family]
    assert arguments_of(first) + arguments_of(second) == [{"city": "Tartu", "days": 2}, {"city": "Lima", "days": 2}]
    assert (first["content"], first["reasoning_content"]) == (None, THOUGHT)
    assert (answer["content"], answer["reasoning_content"], last["content"]) == (ANSWER, THOUGHT, ANSWER)

    exchanges = talk.trace.exchanges
    assert [exchange.parent for exchange in exchanges] == [None, 0, 1, 2]
    assert [talk.model.template.decode(exchange.sampled_ids) for exchange in exchanges] == form.script()
    assert not any(exchange.added_ids[0] in talk.model.model.end_tokens for exchange in exchanges[1:])
    assert all(text in talk.prompts[0] for text in ("Be brief.", "Be kind.", "get_weather"))
    assert all(talk.prompts[-1].count(text) == 1 for text in ("cold in Tartu", "cold in Lima", "Sure?"))


@each_format
def test_without_a_trace_the_next_prompt_has_the_call_and_its_result(start, form):
    talk = start(form)
    talk.trace = None
    talk.reply(form.calling("Tartu"))
    talk.messages.append({"role": "developer", "content": "Hurry."})
    talk.reply(form.answer)
    assert talk.prompts[1].count("Tartu") == 2
    assert "Hurry." in talk.prompts[1]


@pytest.mark.parametrize("name", ["Gemma 3", "Gemma 4", "GLM", "SmolLM3", "Mistral Small 3.2"])
def test_text_and_two_calls_in_one_turn(start, name):
    form = FORMATS[name]
    talk = start(form)
    end_token = talk.model.template.decode(talk.model.template.encode(form.call)[-1:])
    reply = talk.reply("Both." + form.calling("Tartu").removesuffix(end_token) + form.calling("Lima"))
    assert reply["content"] == "Both."
    assert len({call["id"] for call in reply["tool_calls"]}) == 2
    talk.reply(form.answer)
    assert talk.trace.exchanges[1].parent == 0
    assert talk.prompts[1].index("cold in Tartu") < talk.prompts[1].index("cold in Lima")


def test_gpt_oss_is_shown_every_call_of_another_models_turn(start):
    other = start(FORMATS["Qwen 3"])
    other.reply(HERMES_CALL.replace("CITY", "Tartu") + FORMATS["Qwen 3"].calling("Lima"))
    talk = start(FORMATS["gpt-oss"])
    talk.messages = other.messages
    talk.reply(FORMATS["gpt-oss"].answer)
    assert talk.prompts[0].count("<|call|>") == 2


@pytest.mark.parametrize(
    ("name", "shown"),
    [("Kimi K2", "## Return of functions.get_weather:7 "), ("Mistral Small 3.2", "[TOOL_RESULTS]a1b2c3d4e ")],
)
def test_a_result_has_the_id_that_the_model_gave_its_call(start, name, shown):
    talk = start(FORMATS[name])
    talk.reply(FORMATS[name].call)
    talk.reply(FORMATS[name].answer)
    assert shown in talk.prompts[1]


def test_a_token_that_opens_the_next_message_is_never_left_out(start):
    talk = start(FORMATS["GLM"])
    talk.reply("No call.<|observation|>")
    talk.reply("Yes.<|user|>")
    assert talk.prompts[1].endswith("No call.<|observation|><|user|>Sure?<|assistant|>")


def test_a_template_that_ignores_tools_is_told_of_them_in_its_own_syntax(start):
    talk = start(FORMATS["DeepSeek V3.1"])
    talk.reply(FORMATS["DeepSeek V3.1"].answer)
    assert "To call one, write <｜tool▁calls▁begin｜>" in talk.prompts[0]


def test_phi_4_mini_gets_the_tools_in_its_own_slot(start):
    talk = start(FORMATS["Phi-4-mini"])
    talk.reply(FORMATS["Phi-4-mini"].answer)
    assert talk.prompts[0].startswith(f"<|system|><|tool|>{json.dumps([TOOLS[0]['function']])}<|/tool|><|end|>")


@pytest.mark.parametrize("name", ["SmolLM3", "Gemma 3", "Phi-4-mini"])
def test_an_export_keeps_the_call_that_the_template_would_drop(start, project, name):
    talk, form = start(FORMATS[name]), FORMATS[name]
    asked = {
        "input": [{"role": "user", "content": "How warm?"}],
        "tools": [{"type": "function"} | TOOLS[0]["function"]],
    }

    def respond(sampled, earlier):
        talk.model.engine.reply = sampled
        request = asked | {"model": "any", "input": asked["input"] + earlier}
        return asyncio.run(talk.model.responses(request, Caller(Rollout("test.0"), None)))

    [call] = respond(form.calling("Tartu"), [])["output"]
    earlier = [call, {"type": "function_call_output", "call_id": call["call_id"], "output": "cold"}]
    response = respond(form.answer, earlier)
    response["output"][:0] = earlier
    project.write("out.jsonl", [{"responses_create_params": asked, "response": response, "reward": 1}])
    project.run("ng_export", "out.jsonl")
    [example] = lines(project.folder / "out_sft.jsonl")
    tokenizer = talk.model.template.tokenizer
    text = tokenizer.apply_chat_template(example["messages"], tools=json.loads(example["tools"]), tokenize=False)
    assert "Tartu" in text
    assert text.startswith(talk.prompts[1] + "ANSWER")


def test_a_template_that_reads_only_parts_is_given_parts(start):
    form = FORMATS["Qwen 3"]
    parts = "{% for part in m.content %}{{ part.text }}{% endfor %}"
    talk = start(replace(form, template=form.template.replace("{{ m.content }}", parts)))
    talk.reply(form.calling("Tartu"))
    talk.reply(form.answer)
    assert all(text in talk.prompts[1] for text in ("How warm?", "cold in Tartu"))


def test_a_base_model_is_given_its_template_and_stops_where_that_ends_a_turn(start):
    form = FORMATS["Qwen 3"]
    base = replace(form, template="", eos="<|endoftext|>")
    with pytest.raises(MeshError, match="set chat_template"):
        start(base).reply(form.answer)
    assert start(base, chat_template=form.template).reply(form.answer)["content"] == "ANSWER"


def test_unknown_calls_are_refused_and_plain_chat_is_served(start):
    talk = start(ODD_CALLS)
    with pytest.raises(MeshError, match="tool_format") as refusal:
        talk.reply(ODD_CALLS.call)
    assert refusal.value.status == 400
    assert talk.reply("<think>Hm.</think>Four<|im_end|>", tools=[])["content"] == "Four"


def test_unknown_reasoning_is_refused_once_it_is_in_play(start):
    talk = start(ODD_THOUGHTS)
    assert talk.reply("Four<|im_end|>")["content"] == "Four"
    with pytest.raises(MeshError, match="reasoning is not known"):
        talk.reply("(muse)Five(done)Four<|im_end|>")


@pytest.mark.parametrize("thought", ["(muse)THOUGHT(done)", ""], ids=["kept", "dropped"])
def test_a_prompt_that_opens_unknown_reasoning_is_refused(start, thought):
    talk = start(replace(ODD_THOUGHTS, template=chatml(HERMES_CALLS, thought, opened="(muse)")))
    with pytest.raises(MeshError, match="reasoning is not known"):
        talk.reply("Five(done)Four<|im_end|>")
    assert not talk.prompts


def test_unknown_reasoning_that_the_prompt_turns_off_is_no_obstacle(start):
    talk = start(replace(ODD_THOUGHTS, template=chatml(HERMES_CALLS, "(muse)THOUGHT(done)", opened="(muse)(done)")))
    assert talk.reply("Four<|im_end|>")["content"] == "Four"


def test_a_response_template_that_closes_on_the_end_token(tmp_path):
    tokenizer = tokenizer_for(ODD_CALLS)
    call = {"open_pattern": r"\[call (?P<name>\w+) ", "close": "]<|im_end|>", "repeats": True, "content": "json"}
    call["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    thought = {"open": "<think>", "close": "</think>", "content": "text"}
    fields = {"reasoning_content": thought, "tool_calls": call, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    talk = Conversation(tmp_path, tokenizer)
    assert arguments_of(talk.reply(ODD_CALLS.calling("Tartu"))) == [{"city": "Tartu"}]
    malformed = talk.reply("<think>Hm.</think>[call get_weather {]<|im_end|>")
    assert (malformed["reasoning_content"], malformed["content"]) == ("Hm.", "[call get_weather {]")


def test_reasoning_that_only_the_response_template_knows(tmp_path):
    tokenizer = tokenizer_for(replace(ODD_THOUGHTS, template=chatml(HERMES_CALLS, thought="")))
    fields = {"thinking": {"open": "(muse)", "close": "(done)", "content": "text"}, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    reply = Conversation(tmp_path, tokenizer).reply("(muse)Five(done)Four<|im_end|>", tools=[])
    assert (reply["reasoning_content"], reply["content"]) == ("Five", "Four")


OWN_FAMILY = r"""
from models_servers.tokens.families import Family, ToolCall

class Brackets(Family):
    call_start = "[call "

    def read_calls(self, cursor, tools):
        name = cursor.expect(r"\w+")[0]
        arguments = cursor.json()
        cursor.expect(r"\]")
        return [ToolCall.of(name, arguments)]

def other(): ...
"""


def test_a_family_of_the_users_own(start, tmp_path):
    (tmp_path / "own.py").write_text(OWN_FAMILY)
    talk = start(ODD_CALLS, tool_format=f"{tmp_path}/own.py:Brackets")
    assert arguments_of(talk.reply(ODD_CALLS.calling("Tartu"))) == [{"city": "Tartu"}]
    with pytest.raises(UsageError, match="must be a subclass"):
        start(ODD_CALLS, tool_format=f"{tmp_path}/own.py:other")


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
def test_a_request_turns_the_templates_thinking_on_and_off(start, switch):
    opened = f"{{{{ '<think>' if {switch} else '<think></think>' }}}}"
    talk = start(Format("", chatml(HERMES_CALLS, opened=opened), HERMES_CALL), chat_template_kwargs={switch: True})
    talk.model.engine.reply = "One.</think>Two.<|im_end|>"

    def thought(**fields):
        reply = asyncio.run(talk.model.chat({"messages": talk.messages, **fields}, Caller(Rollout("test.0"), None)))
        return reply["choices"][0]["message"].get("reasoning_content")

    assert [thought(thinking={"type": kind}) for kind in ("enabled", "disabled")] == ["One.", None]
    assert thought() == "One."
    assert [prompt.rpartition("\n")[2] for prompt in talk.prompts] == ["<think>", "<think></think>", "<think>"]
