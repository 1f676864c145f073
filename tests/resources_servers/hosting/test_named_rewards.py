import math

import numpy
import pytest

import rollmesh
from ng_core import Environment, Verdict


def scored(make_verdict, **weights):
    class Parts(Environment):
        def verify(self, response):
            return make_verdict()

    config = {"reward_weights": weights}
    return rollmesh.rehearse(Parts, task={"prompt": "Go."}, replies=["Done."], config=config).verdict


def test_the_reward_is_the_weighted_sum_and_a_part_without_a_weight_counts_once():
    parts = {"correct": numpy.bool_(True), "format": numpy.float32(0.5), "length": 30}
    verdict = scored(lambda: Verdict(rewards=parts, n_rows=2), format=0.5, length=0)
    assert verdict.model_dump() == {"reward": 1.25, "rewards": {"correct": 1, "format": 0.5, "length": 30}, "n_rows": 2}
    assert Verdict(rewards=parts).reward == 31.5


@pytest.mark.parametrize("rewards", [{"correct": 1}, [1, 2]])
def test_a_stated_reward_stands_whatever_is_beside_it(rewards):
    assert scored(lambda: Verdict(reward=0, rewards=rewards), correct=2).model_dump() == {
        "reward": 0,
        "rewards": rewards,
    }


@pytest.mark.parametrize(
    ("rewards", "weights", "cause"),
    [
        ({"correct": 1}, {"corect": 2}, "weight for 'corect', but the verdict's rewards are correct.*did you mean"),
        ({"correct": math.nan}, {}, r"rewards\['correct'\] must be a finite number, not nan"),
        ({"correct": "1"}, {}, "must be a finite number, not '1'"),
        ({"correct": None}, {}, "must be a finite number, not None"),
        ({}, {}, "one or more names"),
        ([1, 2], {}, "one or more names"),
        ({"correct": 1e308}, {"correct": 10}, "weighted sum of the rewards is not a finite number"),
    ],
)
def test_parts_that_give_no_reward_fail_the_rollout_with_the_cause(rewards, weights, cause):
    with pytest.raises(rollmesh.MeshError, match=cause):
        scored(lambda: Verdict(rewards=rewards), **weights)


def test_a_weight_must_be_finite():
    with pytest.raises(rollmesh.UsageError, match=r"reward_weights\.correct.*finite"):
        scored(lambda: Verdict(rewards={"correct": 1}), correct=math.inf)
