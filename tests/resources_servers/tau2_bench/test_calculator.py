import pytest

from resources_servers.tau2_bench.calculator import calculate


@pytest.mark.parametrize(("expression", "value"), [(" 2 + 3 * 4", 14), ("-(7 // 2) / 4", -0.75), ("2 ** 10", 1024)])
def test_it_does_arithmetic(expression, value):
    assert calculate(expression, {}, {}) == value


@pytest.mark.parametrize(
    "expression", ["9**9**9**9", "1/0", "(1", "...", "()*3", "1+" * 6000 + "1"], ids=lambda e: e[:9]
)
def test_a_mistake_raises_at_once(expression):
    with pytest.raises((ArithmeticError, SyntaxError, ValueError)):
        calculate(expression)
