import json

import pytest

from ng_core.datasets.chats import read_chat, read_pair
from ng_core.datasets.options import DatasetOptions

ASK = {"role": "user", "content": "Sum?"}
SAY = {"role": "assistant", "content": "4"}
NO = {"role": "assistant", "content": "5"}


def transcripts(row, read=read_chat, **options):
    return read(row, DatasetOptions(**options), 50)["transcripts"]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": [ASK, SAY], "tools": "null", "answer": "other"}, {}),
        ({"Messages": json.dumps([ASK, SAY, ASK])}, {}),
        ({"prompt": "Sum?", "messages": [ASK | {"tool_calls": None}, SAY]}, {}),
        ({"messages": [ASK | {"content": [{"type": "text", "text": "Sum?"}]}, SAY]}, {}),
        ({"conversations": [{"from": "human", "value": "Sum?"}, {"from": "gpt", "value": "4"}]}, {}),
        ({"prompt": [ASK], "completion": [SAY]}, {}),
        ({"question": "Sum?", "answer": 4}, {}),
        ({"instruction": "Sum?", "input": "", "output": "4"}, {}),
        ({"q": "Sum", "a": "4"}, {"prompt_template": "{q}?", "answer_column": "a"}),
    ],
)
def test_the_usual_shapes_give_the_same_chat(row, options):
    assert transcripts(row, **options) == [{"messages": [ASK, SAY], "tools": [], "trained": [1]}]


@pytest.mark.parametrize(
    ("row", "trained"),
    [
        ({"messages": [ASK, NO, ASK, SAY]}, [1, 3]),
        ({"messages": [ASK, NO | {"weight": 0}, ASK, SAY]}, [3]),
        ({"prompt": [ASK, NO, ASK], "completion": "4", "system": "Be brief."}, [4]),
        ({"prompt": [ASK, NO, ASK], "response": "4"}, [3]),
        ({"messages": [NO, ASK, SAY]}, [2]),
    ],
)
def test_which_replies_are_learnt(row, trained):
    assert transcripts(row)[0]["trained"] == trained


def test_calls_without_ids_are_answered_in_order():
    calls = [{"name": "f", "arguments": {"n": n}} for n in (1, 2)]
    results = [{"role": "tool", "content": {"n": n}} for n in (1, 2)]
    row = {"messages": [ASK, {"role": "assistant", "tool_calls": calls, "thinking": "Hm"}, *results, SAY]}
    [chat] = transcripts(row | {"tools": '[{"name": "f"}]'})
    _, calling, *answers, _ = chat["messages"]
    assert [call["id"] for call in calling["tool_calls"]] == [answer["tool_call_id"] for answer in answers]
    assert (calling["reasoning_content"], json.loads(answers[1]["content"])) == ("Hm", {"n": 2})
    assert chat["tools"] == [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "chosen": [SAY], "rejected": [NO]},
        {"prompt": "Sum?", "chosen": "4", "rejected": "5"},
        {"prompt": "Sum?", "chosen": [ASK, SAY], "rejected": [ASK, NO], "messages": [ASK, SAY]},
        {"chosen": [ASK, SAY], "rejected": [ASK, NO]},
    ],
)
def test_the_usual_shapes_give_the_same_pair(row):
    assert [(one["messages"], one["trained"]) for one in transcripts(row, read_pair)] == [
        ([ASK, SAY], [1]),
        ([ASK, NO], [1]),
    ]


@pytest.mark.parametrize(
    ("read", "row", "message"),
    [
        (read_chat, {"text": "a"}, "no prompt among the columns"),
        (read_chat, {"question": "", "answer": "a"}, "no prompt: 'question' is empty"),
        (read_chat, {"messages": [{"role": "user", "value": "a"}, SAY]}, "of the user, has no content"),
        (read_chat, {"prompt": "a"}, "no reply of the assistant among"),
        (read_chat, {"messages": [ASK, SAY | {"content": " "}]}, "is empty"),
        (read_chat, {"messages": [ASK, {"role": "asistant", "content": "4"}, SAY]}, "did you mean 'assistant'"),
        (read_chat, {"messages": [ASK | {"content": [{"type": "image"}]}, SAY]}, "the row has 0"),
        (read_chat, {"messages": [ASK, SAY], "videos": ["a.mp4"]}, "only text"),
        (read_chat, {"responses_create_params": {}, "reward": 0, "prompt": "a", "response": {}}, "ng_export"),
        (read_chat, {"prompt": "a", "chosen": "b", "rejected": "c"}, "no reply"),
        (read_pair, {"messages": [ASK, SAY]}, "needs `chosen` and `rejected`"),
        (read_pair, {"prompt": "a", "chosen": "b", "rejected": "b"}, "are the same"),
        (read_pair, {"chosen": "b", "rejected": "c"}, "has no prompt"),
    ],
)
def test_what_is_refused(read, row, message):
    with pytest.raises(ValueError, match=message):
        transcripts(row, read)
