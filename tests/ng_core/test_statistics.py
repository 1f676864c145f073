import math
import random

import pytest
from scipy import stats

from ng_core.statistics import clustered_mean, paired_difference


@pytest.mark.parametrize("tasks", [2, 3, 5, 6, 7, 30, 1000])
def test_a_paired_difference_is_that_of_scipys_paired_t_test(tasks):
    chance = random.Random(tasks)
    a = [chance.random() for _ in range(tasks)]
    b = [value + chance.gauss(0.1, 0.2) for value in a]
    ours = paired_difference(a, b)
    theirs = stats.ttest_rel(b, a)
    assert ours.tasks == tasks
    assert ours.difference == pytest.approx(ours.mean_b - ours.mean_a)
    assert ours.difference / ours.stderr == pytest.approx(theirs.statistic)
    assert ours.interval == pytest.approx(tuple(theirs.confidence_interval()), abs=ours.stderr * 1e-3)


def test_one_task_has_a_difference_but_no_error():
    alone = paired_difference([0.25], [1])
    assert (alone.difference, alone.stderr, alone.interval) == (0.75, None, None)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_with_equal_repeats_the_error_is_scipys_over_the_tasks_means(offset):
    tasks = [[1, 0, 1, 1], [0, 0, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0], [0.5, 1, 0, 0]]
    mean = clustered_mean([offset + value for value in task] for task in tasks)
    assert (mean.tasks, mean.count) == (5, 20)
    assert mean.stderr == pytest.approx(stats.sem([sum(task) / 4 for task in tasks]))


def test_with_unequal_repeats_the_error_is_the_cluster_robust_one():
    mean = clustered_mean([[1, 1, 1], [0], [], [1, 0]])
    residuals = (3 - 3 * 2 / 3, 0 - 2 / 3, 1 - 2 * 2 / 3)
    assert mean.mean == pytest.approx(2 / 3)
    assert mean.stderr == pytest.approx(math.sqrt(sum(residual**2 for residual in residuals) * 3 / 2) / 6)


@pytest.mark.parametrize("tasks", [8, 60])
def test_on_equal_models_the_interval_covers_zero_95_times_in_100(tasks):
    """Each model has its own weak tasks, so an error that took rollouts as independent would be too small."""
    chance = random.Random(0)

    def pass_rate(ease):
        own_ease = min(1, max(0, ease + chance.gauss(0, 0.3)))
        return sum(chance.random() < own_ease for _ in range(4)) / 4

    covered = 0
    for _ in range(2000):
        eases = [chance.random() for _ in range(tasks)]
        low, high = paired_difference(list(map(pass_rate, eases)), list(map(pass_rate, eases))).interval
        covered += low <= 0 <= high
    assert covered / 2000 == pytest.approx(0.95, abs=0.015)
