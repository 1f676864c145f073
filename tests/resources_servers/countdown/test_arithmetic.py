import contextlib
import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resources_servers.countdown.arithmetic import evaluate


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("8 / (3 - 8 / 3)", 24),
        ("1 / 49 * 49", 1),
        ("10 - 3 - 2", 5),
        ("24 / 4 / 2", 3),
        ("2 + 3 * 4 - 20", -6),
        ("7 ÷ 2 × 3 − 1", Fraction(19, 2)),
        (r"$\frac{8}{3 - \frac{8}{3}} \times \left(1 + 1\right)$", 48),
        ("(" * 499 + "1" + ")" * 499, 1),
    ],
)
def test_values_are_exact(expression, value):
    assert evaluate(expression) == (value, [int(digits) for digits in re.findall(r"\d+", expression)])


@pytest.mark.parametrize(
    "expression",
    [
        "",
        "9**9**9",
        "2^3",
        "7//2",
        "1.5",
        "1e9",
        "1 2",
        "2(3)",
        "-1",
        "(1",
        "1)",
        "1)+(2",
        "()",
        "²",
        "1/(2-2)",
        "id(1)",
    ],
)
def test_anything_else_is_refused(expression):
    with pytest.raises(ValueError):
        evaluate(expression)


def test_length_is_bounded():
    with pytest.raises(ValueError, match="longer than"):
        evaluate("9*" * 500 + "9")


@given(st.text("019+-*/(){} \\٣"))
def test_no_text_raises_another_error(text):
    with contextlib.suppress(ValueError):
        evaluate(text)
