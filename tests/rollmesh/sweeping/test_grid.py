import pytest

from ng_core.protocol.errors import UsageError
from rollmesh.sweeping.grid import combinations_of, split_arguments


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-6,1e-5", [1e-6, 1e-5]),
        ("true,null, a", [True, None, "a"]),
        ("[a,b],[c]", [["a", "b"], ["c"]]),
        ("{a: 1, b: 2},{a: 3}", [{"a": 1, "b": 2}, {"a": 3}]),
        ("'a,b',\"c\"", ["a,b", "c"]),
        ("it's,that's", ["it's", "that's"]),
        ("range(1,6,2)", [1, 3, 5]),
        ("choice(a,b)", ["a", "b"]),
    ],
)
def test_commas_separate_values(text, values):
    assert split_arguments(["+limit=1", f"+a.b={text}"]) == (["+limit=1"], {"a.b": values})


@pytest.mark.parametrize("word", ["+a=[1,2]", "+a='x, y'", "+a={b: 1, c: 2}", "+a=${oc.env:A,b}", "+p.a,b=0-3", "~a"])
def test_other_commas_do_not(word):
    assert split_arguments([word]) == ([word], {})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["+a=1"], "nothing is swept"),
        (["+a=1,"], "empty value"),
        (["+a=1,1"], "twice"),
        (["+a=1,2", "+a=3"], "only once"),
        (["+a=range(0)"], "no value"),
        (["+a=range(999999999999)"], "more than 1,000"),
        (["+a=range(100)", "+b=range(100)"], "10,000 runs"),
        (["+a=interval(0,1)"], "not supported"),
    ],
)
def test_a_bad_grid_is_refused(words, message):
    with pytest.raises(UsageError, match=message):
        combinations_of(split_arguments(words)[1])


def test_names_are_distinct_folders_whatever_the_order_of_keys():
    names = [run.name for run in combinations_of({"seed": [0, 1], "trainer.learning_rate": [0.5]})]
    assert names == ["learning_rate=0.5_seed=0", "learning_rate=0.5_seed=1"]
    assert [run.name for run in combinations_of({"trainer.learning_rate": [0.5], "seed": [0, 1]})] == names
    awkward = [run.name for run in combinations_of({"a": ["../x", "..-x", "1", 1, "", "é" * 300, ["b", "c"]]})]
    assert len(set(awkward)) == 7
    assert not any("/" in name or "," in name or len(name) > 60 for name in awkward)
