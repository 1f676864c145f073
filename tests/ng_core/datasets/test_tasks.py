import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.tasks import PARAMS, normalise

USER = {"role": "user", "content": "2+2?"}
REQUEST = {"input": [USER]}


def task(row, **options):
    return normalise(copy.deepcopy(row), DatasetOptions(**options), 100)


def filled(template, row, **options):
    return task(row, prompt_template=template, **options)[PARAMS]["input"][0]["content"]


@pytest.mark.parametrize(
    "row",
    [
        *({name: "2+2?"} for name in ("prompt", "question", "problem", "query", "Problem")),
        {"messages": [USER]},
        {"prompt": [USER]},
        {"messages": json.dumps([USER]), "tools": ""},
        {"prompt": None, "query": "2+2?"},
    ],
)
def test_prompt_columns(row):
    assert task(row) == {**row, PARAMS: REQUEST}


@pytest.mark.parametrize(
    ("columns", "answer"),
    [
        ({"answer": 0}, 0),
        ({"answer": False}, False),
        ({"expected_answer": "4", "answer": "four"}, "4"),
        ({"answer": float("nan"), "ground_truth": "4"}, "4"),
        ({"reward_model": {"ground_truth": "4"}}, "4"),
        ({"answer": "2+2=<<2+2=4>>4\n#### 4"}, "2+2=<<2+2=4>>4\n#### 4"),
        ({"answer": " "}, "none"),
    ],
)
def test_answer_columns(columns, answer):
    assert task({"question": "2+2?", **columns}).get("expected_answer", "none") == answer


def test_a_nemo_gym_row_is_untouched():
    row = {PARAMS: {"input": "2+2?", "tools": None}, "question": "x", "expected_answer": 4, "agent_ref": {"name": "a"}}
    assert task(row) == row


def test_a_prompt_option_replaces_only_the_input_of_a_nemo_gym_row():
    params = {"input": "old", "temperature": 0.5}
    assert task({PARAMS: params, "text": "2+2?"}, prompt_column="text") == {
        PARAMS: {**REQUEST, "temperature": 0.5},
        f"input_{PARAMS}": params,
        "text": "2+2?",
    }


def test_colliding_columns_are_kept_aside():
    row = {"query": "2+2?", "response": "4", "reward": 7, "input_reward": 8, "expected_answer": "5"}
    assert task(row, answer_column="response") == {
        "query": "2+2?",
        "input_response": "4",
        "input_input_reward": 7,
        "input_reward": 8,
        "input_expected_answer": "5",
        "expected_answer": "4",
        PARAMS: REQUEST,
    }


def test_chat_messages_and_tools_become_responses_items():
    add = {"name": "add", "parameters": {"type": "object"}}
    row = {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "2+2?"}], "tool_calls": None},
            {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": {**add, "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "c", "content": "no arguments"},
            {"role": "assistant", "content": "Again.", "tool_calls": [{"name": "add", "arguments": {"a": 2}}]},
            {"role": "tool", "content": [{"type": "text", "text": "4"}]},
        ],
        "tools": [{"type": "function", "function": add}, {"type": "function", "name": "stop"}],
    }
    assert task(row) == {
        **row,
        PARAMS: {
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "2+2?"}]},
                {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": "no arguments"},
                {"role": "assistant", "content": "Again."},
                {"type": "function_call", "call_id": "call_4", "name": "add", "arguments": '{"a":2}'},
                {"type": "function_call_output", "call_id": "call_4", "output": "4"},
            ],
            "tools": [{"type": "function", **add}, {"type": "function", "name": "stop"}],
        },
    }


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({PARAMS: {**REQUEST, "temprature": 1}}, {}, "unknown parameter 'temprature'; did you mean 'temperature'"),
        ({PARAMS: {}}, {}, f"{PARAMS}: input: Field required"),
        ({PARAMS: [USER]}, {}, "must be an object"),
        ({"question": 7}, {}, "'question' must be text"),
        ({"messages": [{**USER, "role": "User"}]}, {}, "unknown role 'User'; did you mean 'user'"),
        ({"messages": []}, {}, "'messages' is empty"),
        ({"messages": [{"role": "user"}]}, {}, "messages: .*needs 'content'"),
        ({"messages": [USER, {"role": "assistant", "content": "4"}]}, {}, "ends with the assistant's reply"),
        ({"prompt": str([USER])}, {}, "'prompt' holds text that is not valid JSON"),
        ({"prompt": "q", "tools": ["add"]}, {}, "column 'tools'"),
        ({"prompt": "q", "gold": "", "answer": 1}, {"answer_column": "gold"}, "'gold' is empty"),
        ({"question": "q"}, {"prompt_template": "{qestion}"}, "'qestion'.*did you mean 'question'"),
        ({"question": "q"}, {"prompt_template": "{{question}}"}, "names no column"),
        ({"question": None}, {"prompt_template": "Solve {question}"}, "null"),
        ({"question": ""}, {"prompt_template": "Solve {question}"}, "empty"),
        ({"prompt": [USER]}, {"prompt_template": "Solve {prompt}"}, "list of messages"),
    ],
)
def test_refusals(row, options, message):
    with pytest.raises(ValueError, match=message):
        task(row, **options)


@pytest.mark.parametrize(
    "text",
    [r"\boxed{}", r"\boxed{answer}", r"\boxed{\text{answer}}", r"\frac{a}{b} x^{n} a_{i} \{1, 2\}", '{"a": 1} {2} {'],
)
def test_other_braces_in_a_template_stay(text):
    assert filled("{question} " + text, {"question": "Q", "answer": "4"}) == "Q " + text


def test_a_template_takes_any_column():
    row = {"Text (en)": "Q", "id": 0, "meta": {"unit": "m"}, "answer": "4"}
    assert filled(r"{id}_{Text (en)}\n{meta.unit} \boxed{{answer}}", row) == r"0_Q\nm \boxed{answer}"
    assert filled("Solve: {prompt}", row, prompt_column="text (en)") == "Solve: Q"


@given(st.lists(st.sampled_from(["{answer}", "{question}", "{{", "}", "\\1", "\\", "x"]), min_size=1).map("".join))
def test_row_text_is_never_expanded(text):
    assert filled("<{question}>", {"question": text, "answer": "4"}) == f"<{text}>"
