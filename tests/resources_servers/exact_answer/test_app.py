import asyncio

import pytest

from ng_core import Response
from resources_servers.exact_answer.app import ExactAnswer, ExactAnswerConfig, Task


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (4.0, ["4", "4.0"], ["04", "4.5", "40"]),
        ("4.0", ["4", "4.0"], ["5"]),
        (-120.0, ["-120"], ["-12", "120"]),
        (1e16, ["10000000000000000"], ["1"]),
        ("1e-05", ["0.00001", "1e-05"], ["0"]),
        (True, ["True", "true"], ["false", "1"]),
        ("007", ["007"], ["7"]),
        ("3.10", ["3.10"], ["3.1"]),
        ("Paris", ["Paris"], ["paris", ""]),
    ],
)
def test_a_gold_that_a_table_has_retyped(gold, right, wrong):
    environment = ExactAnswer()
    environment.config = ExactAnswerConfig()
    environment.task = Task(expected_answer=gold)

    def reward(answer):
        response = Response.model_validate({"output": [{"content": f"<answer>{answer}</answer>"}]})
        return asyncio.run(environment.verify(response)).reward

    assert [answer for answer in right + wrong if reward(answer)] == right
