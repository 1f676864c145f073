import pytest

from ng_core.jsontext import loads_within


@pytest.mark.parametrize("text", ["", "[{" * 5000], ids=["short", "long, with brackets"])
def test_the_nesting_limit_is_exact_whatever_the_strings_hold(text):
    def nested(depth):
        return ("[" * depth + f'"{text}"' + "]" * depth).encode()

    assert loads_within(nested(1), 10) == [text]
    assert loads_within(nested(10), 10)
    with pytest.raises(ValueError, match="max_nesting"):
        loads_within(nested(11), 10)
