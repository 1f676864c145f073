import itertools
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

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
    counts = {"expected": 2, "scored": 1, "failed": 1, "missing": 0}
    assert tally.counts() == counts | {"mean_reward": 1, "mean_reward_range": [0.5, 1]}


@pytest.mark.parametrize(("rewards", "expected"), [([1, 1], [0.5, 1]), ([-2, 4], [-0.5, 2.5])])
def test_failures_give_the_range_that_the_mean_could_have(rewards, expected):
    tally = Tally(4, 1)
    for task, reward in enumerate(rewards):
        tally.add_score((task, 0), {"reward": reward})
    assert "mean_reward_range" not in tally.statistics()
    for task in (2, 3):
        tally.add_failure((task, 0), {"error": {"type": "judge_failed", "server": "judge", "message": ""}})
    assert tally.statistics()["mean_reward_range"] == expected


@pytest.mark.parametrize(("pass_reward", "expected"), [(None, {}), (0.9, {"1": 0.75}), (1, {"1": 0})])
def test_rewards_that_never_reach_one_have_a_pass_rate_only_on_request(pass_reward, expected):
    tally = Tally(4, 1, pass_reward=pass_reward)
    for task, reward in enumerate([0.98, 0.95, 0.97, -0.02]):
        tally.add_score((task, 0), {"reward": reward})
    assert tally.statistics()["pass_at_k"] == expected


@pytest.mark.parametrize(
    ("returns", "pass_reward", "expected"), [([7, 3], None, {}), ([7, 3], 5, {"1": 0.5}), ([1, 0], None, {"1": 0.5})]
)
def test_a_simulator_that_pays_by_the_step_has_a_pass_rate_only_on_request(returns, pass_reward, expected):
    tally = Tally(2, 1, pass_reward=pass_reward)
    for task, reward in enumerate(returns):
        tally.add_score((task, 0), {"reward": reward, "returns": [reward]})
    assert tally.statistics()["pass_at_k"] == expected


def test_each_metric_has_its_own_count_and_clustered_error_in_all_and_in_each_slice():
    tally = Tally(4, 3, by="hard")
    sizes = [[1, 3], [5, 7], [2, 2], [None, None]]
    for repeat, task in itertools.product(range(2), range(4)):
        verdict = {"reward": task, "rewards": {"correct": task}, "size": sizes[task][repeat], "note": "text"}
        columns = {"id": task, "hard": [False, False, True, None][task]}
        tally.add_score((task, repeat), columns | verdict | {"_ng_verdict_fields": ["rewards", "size", "note"]})
    summary = tally.statistics()
    assert summary == tally.statistics()
    assert summary["metric_statistics"] == {
        "rewards/correct": pytest.approx({"mean": 1.5, "count": 8, "stderr": stats.sem([0, 1, 2, 3])}),
        "size": pytest.approx({"mean": 10 / 3, "count": 6, "stderr": stats.sem([2, 6, 2])}),
    }
    assert summary["pass_at_k_statistics"]["2"] == pytest.approx({"mean": 0.75, "count": 4, "stderr": 0.25})
    easy, hard = summary["by"]["groups"]
    assert (easy["group"], easy["tasks"], easy["scored"], easy["mean_reward"]) == (False, 2, 4, 0.5)
    assert easy["metric_statistics"]["size"] == pytest.approx({"mean": 4, "count": 4, "stderr": 2})
    assert (hard["group"], hard["mean_reward_stderr"], summary["by"]["without_value"]) == (True, None, 2)


@pytest.mark.parametrize(("by", "problem"), [("id", "more than 1000"), ("di", "no scored rollout has 'di'")])
def test_a_column_that_gives_no_slices_costs_no_score(by, problem):
    tally = Tally(1100, 1, by=by)
    for task in range(1100):
        tally.add_score((task, 0), {"reward": 1, "id": task})
    summary = tally.statistics()
    assert (summary["scored"], summary["by"]["groups"]) == (1100, [])
    assert problem in summary["by"]["problem"]
