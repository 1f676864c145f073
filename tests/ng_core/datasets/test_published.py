"""Our own rows, in the columns of published datasets."""

import json

import pytest

from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.tasks import PARAMS, normalise

MMLU = {"question": "Which is prime?", "subject": "algebra", "choices": ["21", "29", "33", "35"], "answer": 1}
LETTERED = dict(zip("ABCD", MMLU["choices"], strict=True))


def task(row, **options):
    return normalise(dict(row), DatasetOptions(**options), 100)


def prompt(row, **options):
    return task(row, **options)[PARAMS]["input"][0]["content"]


@pytest.mark.parametrize(
    "row",
    [
        MMLU,
        MMLU | {"answer": "B"},
        MMLU | {"answer": "1.0", "choices": json.dumps(MMLU["choices"])},
        {"question": "Which is prime?", "options": MMLU["choices"], "answer": "B", "answer_index": 1},
        {"question": "Which is prime?", "choices": MMLU["choices"], "answer": "b"},
        {"question": "Which is prime?", "options": MMLU["choices"], "expected_answer": "(B)"},
        {"question": "Which is prime?", "options": LETTERED, "answer": "B"},
        {"Question": "Which is prime?", **LETTERED, "E": None, "Answer": "B"},
        {"question": "Which is prime?", "a": 21, "b": 29, "c": 33, "d": 35, "answer": "b"},
        {"question": "Which is prime?", **LETTERED, "subject": "algebra", "answer": 1},
    ],
)
def test_mmlu(row):
    assert prompt(row).startswith("Which is prime?\n\nA: 21\nB: 29\nC: 33\nD: 35\n")
    assert (task(row)["expected_answer"], task(row)["options"][1]) == ("B", {"B": "29"})


@pytest.mark.parametrize("choices", [{"choices": MMLU["choices"]}, LETTERED])
def test_a_gold_that_is_the_text_of_a_choice_is_kept(choices):
    row = {"question": "Which is prime?", **choices, "answer": 29}
    assert (prompt(row), task(row)["expected_answer"]) == ("Which is prime?\n\n- 21\n- 29\n- 33\n- 35", 29)


def test_a_row_is_left_alone_if_it_has_no_choices_or_the_user_names_columns():
    assert prompt({"question": "2+3?", "a": 2, "b": 3, "answer": 5}) == "2+3?"
    assert prompt({"question": "2+3?", "choices": [], "answer": 5}) == "2+3?"
    assert prompt(MMLU, prompt_column="question") == "Which is prime?"


def test_gpqa_is_shuffled_the_same_way_each_time(read):
    header = "Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3,Explanation\n"
    content = header + "".join(f'Q{number},"right\n",x,y,z,secret\n' for number in range(40))
    rows = read("gpqa.csv", content)
    assert rows == read("gpqa.csv", content)
    assert {row.data["expected_answer"] for row in rows} == set("ABCD")
    for row in rows:
        shown = row.data[PARAMS]["input"][0]["content"]
        assert f"\n{row.data['expected_answer']}: right\n" in shown and "secret" not in shown


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({"text": "Add.", "code": "secret", "test_list": ["assert add(1, 2) == 3"]}, "assert add(1, 2) == 3"),
        ({"prompt": "Add.", "code": "secret", "test_list": ["assert add(1, 2) == 3"]}, "assert add(1, 2) == 3"),
        ({"question": "Add.", "input_output": '{"inputs": ["secret"]}', "starter_code": ""}, "standard input"),
        ({"question": "Add.", "input_output": '{"fn_name": "add"}', "starter_code": ""}, "`add`"),
        ({"question": "Add.", "input_output": "{}", "starter_code": "def add(a, b):"}, "def add(a, b):"),
        ({"question_content": "Add.", "public_test_cases": "secret", "starter_code": "class S:"}, "class S:"),
    ],
)
def test_a_programming_task_says_how_it_is_called(row, shown):
    assert prompt(row).startswith("Add.") and shown in prompt(row) and "secret" not in prompt(row)


def turns(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def test_sharegpt():
    call = '{"name": "add", "arguments": {"a": 2}}'
    conversation = turns(("human", "2+2?"), ("function_call", call), ("observation", "4"), ("gpt", "Four."))
    row = task({"conversations": conversation, "system": "Be brief."})
    assert row[PARAMS]["input"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "2+2?"},
        {"type": "function_call", "call_id": "call_2", "name": "add", "arguments": '{"a":2}'},
        {"type": "function_call_output", "call_id": "call_2", "output": "4"},
    ]
    assert row["expected_answer"] == "Four."
    assert task({"conversations": json.dumps(conversation), "answer": "4"})["expected_answer"] == "4"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (MMLU | {"answer": 4}, "4 choices count from 0"),
        (MMLU | {"subject": None}, "from 0 or from 1"),
        ({"question": "q", **LETTERED, "D": "", "answer": "D"}, "the column 'D' is empty"),
        (MMLU | {"answer": "E"}, "neither the letter nor the text"),
        ({"conversations": turns(("narrator", "Once"))}, "from 'narrator'"),
        ({"conversations": turns(("gpt", "Hello"))}, "no turn from a human"),
        ({"prompt": [{"role": "user", "content": "<image>Find x."}], "images": ["a.png"]}, "only a dataset on this"),
        ({"question": "Find x in <video>.", "video": "a.mp4"}, "'video' holds media"),
        ({"question": "Find x.", "images": [{"bytes": {"base64": "/w=="}}]}, "'images': the picture is not a PNG"),
    ],
)
def test_refusals(row, message):
    with pytest.raises(ValueError, match=message):
        task(row)


@pytest.mark.parametrize("row", [{"prompt": "Fix it.", "image": "debian"}, {"prompt": "SVG's <image>?"}])
def test_not_every_image_is_a_picture(row):
    assert prompt(row) == row["prompt"]
