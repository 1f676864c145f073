"""A finished chat gets the tokens that a rollout of it has."""

import asyncio

import pytest

from ng_core.protocol.episode import Trace, claim
from ng_core.protocol.errors import MeshError
from ng_core.protocol.transcripts import Transcript
from tests.support.families import FORMATS, TOOLS, Conversation, tokenizer_for
from tests.support.models import SMOL

QUESTION = {"role": "user", "content": "How warm?"}


def transcribe(talk, messages, tools=TOOLS, **fields):
    trained = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    chat = Transcript(**{"messages": messages, "tools": tools, "trained": trained} | fields)
    return asyncio.run(talk.model.transcribe_chat(chat)).sequences


def replies_in(talk, sequences):
    return [talk.model.template.decode(one.ids[turn.start : turn.end]) for one in sequences for turn in one.turns]


def essence(message):
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message.get("reasoning_content"), message["content"], [call["name"] for call in calls]


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_model_that_says_what_it_was_taught_sees_the_same_tokens_in_a_rollout(tmp_path, form):
    example = Conversation(tmp_path / "example", tokenizer_for(form))
    given = list(map(example.reply, form.script()))
    [taught] = transcribe(example, example.messages)

    rollout = Conversation(tmp_path / "rollout", tokenizer_for(form))
    for text, message in zip(replies_in(example, [taught]), given, strict=True):
        assert essence(rollout.reply(text)) == essence(message)
        # A template may show call ids, which are drawn afresh.
        rollout.messages = example.messages[: len(rollout.messages)]
    [tokens] = claim(Trace(has_tokens=True, exchanges=rollout.trace.exchanges), [None])
    [sampled] = tokens.sequences
    assert (taught.ids, taught.loss_mask) == (sampled.ids, sampled.loss_mask)


@pytest.fixture
def smol(tmp_path):
    import transformers

    return Conversation(tmp_path, transformers.AutoTokenizer.from_pretrained(SMOL))


def test_calls_and_reasoning_that_the_template_would_drop_are_written_out(smol):
    call = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}
    messages = [
        QUESTION,
        {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "3 degrees"},
        {"role": "assistant", "content": "<think>Cold.</think> It is cold."},
    ]
    first, second = replies_in(smol, transcribe(smol, messages))
    assert first.startswith("<think>\nLook it up.\n</think>\n\n<tool_call>")
    assert first.endswith("</tool_call><|im_end|>") and '"Oslo"' in first
    assert second == "<think>Cold.</think> It is cold.<|im_end|>"
    assert replies_in(smol, transcribe(smol, messages, trained=[3])) == [second]
    with pytest.raises(MeshError, match=r"message 2 would not be read back.*does not declare"):
        transcribe(smol, messages, tools=[])


@pytest.mark.parametrize(
    ("reply", "fields", "message"),
    [
        ("Yes<|im_end|> and no", {}, "would not be read back"),
        ("word " * 50, {"max_sequence_tokens": 60}, "more than 60 tokens"),
        ("Yes", {"trained": [0]}, "message 1 is no reply"),
    ],
)
def test_what_would_be_learnt_wrongly_is_refused(smol, reply, fields, message):
    with pytest.raises(MeshError, match=message):
        transcribe(smol, [QUESTION, {"role": "assistant", "content": reply}], tools=[], **fields)
