from collections import Counter

import pytest

from ng_core.protocol.errors import MeshError
from resources_servers.reasoning_gym.config import ReasoningGymConfig
from resources_servers.reasoning_gym.generate import generate_rows

pytestmark = pytest.mark.catalogues


def rows_of(pool, split, **fields):
    return list(generate_rows(pool, ReasoningGymConfig(**fields), split))


def test_a_mix_keeps_its_weights_and_its_options(pool):
    mix = [{"task": "gcd", "weight": 3}, {"task": "chain_sum", "options": {"min_terms": 3, "max_terms": 3}}]
    rows = rows_of(pool, "train", mix=mix, train_size=20)
    assert Counter(row["task"] for row in rows[:4]) == {"gcd": 3, "chain_sum": 1}
    assert Counter(row["task"] for row in rows) == {"gcd": 15, "chain_sum": 5}
    sums = [row["question"].partition(":")[2] for row in rows if row["task"] == "chain_sum"]
    assert {text.count("+") + text.count("-") for text in sums} == {2}
    assert rows == rows_of(pool, "train", mix=mix, train_size=20)
    next_seed = rows_of(pool, "train", mix=mix, train_size=20, seed=1)
    assert not {row["question"] for row in rows} & {row["question"] for row in next_seed}


def test_a_task_with_few_questions_shares_none_between_the_splits(pool):
    task = {"task": "prime_factorization", "options": {"min_value": 2, "max_value": 16}}
    train = [row["question"] for row in rows_of(pool, "train", **task, train_size=30)]
    held_out = [row["question"] for row in rows_of(pool, "validation", **task, seed=5)]
    assert len(train) == 30
    assert not set(train) & set(held_out)
    assert len(set(train)) + len(held_out) == 15


@pytest.mark.parametrize(
    ("options", "message"),
    [({"terms": 3}, "it has min_terms"), ({"seed": 3}, "no option seed"), ({"min_terms": 0}, "must be positive")],
)
def test_bad_options_are_refused(pool, options, message):
    with pytest.raises(MeshError, match=message):
        rows_of(pool, "train", task="chain_sum", options=options)


def test_options_get_the_types_that_json_lacks(pool):
    options = {"min_date": "2001-01-01", "max_date": "2001-12-31", "task_types": ["date"]}
    assert "2001" in rows_of(pool, "train", task="time_intervals", options=options, train_size=1)[0]["question"]
