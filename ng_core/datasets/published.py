"""Benchmarks whose rows spread a prompt over several columns. Each is known by those columns."""

import hashlib
from collections.abc import Callable
from string import ascii_uppercase
from typing import Any, NamedTuple

from ng_core.datasets.columns import Columns
from ng_core.jsontext import Json, as_text, loads

_ASK_FOR_LETTER = "End with the letter of the right option in \\boxed{}."
_ASK_FOR_CODE = "Put the whole solution in one Python code block."
_GPQA_OPTIONS = ("Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")


class Published(NamedTuple):
    prompt: str
    # Of a multiple-choice question: each option's letter and text, and the right letter.
    options: list[Json] | None = None
    answer: str | None = None


def read_published(columns: Columns) -> Published | None:
    """None for a row of any other shape. A column that is null counts as absent, as it does in a joined table."""
    for names, read in _SHAPES:
        if all(_value(columns, name) is not None for name in names) and (task := read(columns)):
            return task
    return None


def _mmlu(columns: Columns) -> Published | None:
    """Also MMLU-Pro, which has `options` and a letter."""
    choices = _value(columns, "choices")
    choices = _value(columns, "options") if choices is None else choices
    if isinstance(choices, str) and choices.lstrip().startswith("["):
        choices = _list("choices", choices)
    # Rows with a prompt or lettered options of their own are ready as they are.
    if not isinstance(choices, list) or any(isinstance(choice, dict) for choice in choices):
        return None
    if _value(columns, "prompt") is not None:
        return None
    letters = list(ascii_uppercase[: len(choices)])
    answer = as_text(_value(columns, "answer")).strip().removesuffix(".0")
    # MMLU counts from 0. Elsewhere a number may count from 1, or be the option's text.
    if answer.isdecimal() and _value(columns, "subject") is not None:
        if int(answer) >= len(letters):
            raise ValueError(f"'answer' is {answer}, but the {len(letters)} choices count from 0")
        answer = letters[int(answer)]
    return _multiple_choice(_text(columns, "question"), choices, answer) if answer in letters else None


def _gpqa(columns: Columns) -> Published:
    question = _text(columns, "question")
    right, *wrong = (_text(columns, name) for name in _GPQA_OPTIONS)

    def place(option: str) -> bytes:
        return hashlib.sha256(f"{question}\n{option}".encode(errors="replace")).digest()

    # The order hides which option is right, and is the same at every reading.
    choices = sorted([right, *wrong], key=place)
    return _multiple_choice(question, choices, ascii_uppercase[choices.index(right)])


def _multiple_choice(question: str, choices: list[Any], answer: str) -> Published:
    options = dict(zip(ascii_uppercase, map(as_text, choices), strict=False))
    listed = "\n".join(f"{letter}: {text}" for letter, text in options.items())
    prompt = f"{question}\n\n{listed}\n\n{_ASK_FOR_LETTER}"
    return Published(prompt, [{letter: text} for letter, text in options.items()], answer)


def _mbpp(columns: Columns) -> Published | None:
    # The sanitised subset calls it `prompt`.
    name = "text" if _value(columns, "prompt") is None else "prompt"
    if not isinstance(_value(columns, name), str):
        return None
    # Only the tests tell the function's name.
    tests = "\n".join(map(as_text, _list("test_list", _value(columns, "test_list"))))
    return Published(f"{_text(columns, name)}\n\nYour code must pass these tests:\n\n{tests}\n\n{_ASK_FOR_CODE}")


def _taco(columns: Columns) -> Published:
    """Also APPS. The tests are parsed only if they must be, since they may be many megabytes."""
    tests = _value(columns, "input_output")
    function = tests.get("fn_name") if isinstance(tests, dict) else None
    if isinstance(tests, str) and '"fn_name"' in tests and not _value(columns, "starter_code"):
        parsed = loads(tests)
        function = parsed.get("fn_name") if isinstance(parsed, dict) else None
    return _programming(_text(columns, "question"), _value(columns, "starter_code"), function)


def _live_code_bench(columns: Columns) -> Published:
    return _programming(_text(columns, "question_content"), _value(columns, "starter_code"), None)


def _programming(question: str, starter_code: Any, function: Any) -> Published:
    if isinstance(starter_code, str) and starter_code.strip():
        how = f"Start from this code:\n\n```python\n{starter_code.rstrip()}\n```"
    elif function:
        how = f"Define the function `{function}`."
    else:
        how = "Read from standard input and write to standard output."
    return Published(f"{question}\n\n{how}\n\n{_ASK_FOR_CODE}")


def _value(columns: Columns, name: str) -> Any:
    return next((value for _, value in columns.present([name])), None)


def _text(columns: Columns, name: str) -> str:
    if not (text := as_text(_value(columns, name)).strip()):
        raise ValueError(f"'{name}' is empty")
    return text


def _list(name: str, value: Any) -> list[Any]:
    try:
        value = loads(value) if isinstance(value, str) else value
    except ValueError:
        value = None
    if not isinstance(value, list):
        raise ValueError(f"'{name}' must be a list, which a CSV file holds as JSON")
    return value


_SHAPES: list[tuple[tuple[str, ...], Callable[[Columns], Published | None]]] = [
    (("choices", "question", "answer"), _mmlu),
    (("options", "answer_index", "question", "answer"), _mmlu),
    ((*_GPQA_OPTIONS, "question"), _gpqa),
    (("test_list",), _mbpp),
    (("input_output", "question"), _taco),
    (("public_test_cases", "question_content"), _live_code_bench),
]
