import itertools
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmesh.collect.tally import Tally


def statistics_of(groups):
    tally = Tally(len(groups), max(map(len, groups)))
    for task, rewards in enumerate(groups):
        for repeat, reward in enumerate(rewards):
            tally.add_score((task, repeat), {"reward": reward})
    return tally.statistics()


@given(st.lists(st.floats(-5, 5), min_size=2, max_size=20))
def test_without_repeats_the_standard_error_is_the_usual_one(rewards):
    expected = statistics.stdev(rewards) / len(rewards) ** 0.5
    assert statistics_of([[reward] for reward in rewards])["mean_reward_stderr"] == pytest.approx(expected, abs=1e-9)


def test_identical_repeats_do_not_shrink_the_standard_error():
    assert statistics_of([[1] * 8, [0] * 8])["mean_reward_stderr"] == statistics_of([[1], [0]])["mean_reward_stderr"]


@given(st.lists(st.lists(st.sampled_from([0, 0.5, 1]), min_size=5, max_size=5), min_size=1, max_size=4))
def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass(groups):
    expected = {
        str(k): statistics.mean(1 in subset for rewards in groups for subset in itertools.combinations(rewards, k))
        for k in (1, 2, 4, 5)
    }
    assert statistics_of(groups)["pass_at_k"] == pytest.approx(expected)


def test_a_failure_enters_no_mean():
    tally = Tally(2, 1)
    tally.add_score((0, 0), {"reward": 1})
    tally.add_failure((1, 0), {"error": {"type": "t", "server": "s", "message": "m"}})
    assert tally.counts() == {"expected": 2, "scored": 1, "failed": 1, "missing": 0, "mean_reward": 1}
