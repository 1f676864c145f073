import tracemalloc

import pytest

from ng_core.jsontext import dumps, loads, loads_within


@pytest.mark.parametrize("text", ["", "[{" * 5000], ids=["short", "long, with brackets"])
def test_the_nesting_limit_is_exact_whatever_the_strings_hold(text):
    def nested(depth):
        return ("[" * depth + f'"{text}"' + "]" * depth).encode()

    assert loads_within(nested(1), 10) == [text]
    assert loads_within(nested(10), 10)
    with pytest.raises(ValueError, match="max_nesting"):
        loads_within(nested(11), 10)


def test_a_long_body_holds_no_more_memory_than_its_length():
    value = {"input": "a" * 30_000}
    tracemalloc.start()
    try:
        bodies = [dumps(value) for _ in range(100)]
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert loads(bodies[0]) == value
    assert held < 2 * sum(map(len, bodies))
