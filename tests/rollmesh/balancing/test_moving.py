"""Whole runs under `auto`, on GPUs that are only names."""

import re
import signal

import pytest

from tests.support.project import alive, request, wait_for
from tests.support.slow_sampling import (
    ROLLOUTS_PER_STEP,
    assert_nothing_lost,
    moves,
    sampled_on,
    splits,
    until,
    write_slow_task,
)
from tests.support.training import start_training, step_rows

pytestmark = [pytest.mark.training, pytest.mark.timeout(900)]

# It stands for a model that does not fit on one GPU.
HUNGRY_LOSS = """
    import os

    def loss(logprobs, start, sampler, advantages):
        if "WORLD_SIZE" not in os.environ:
            raise MemoryError("out of memory")
        return -logprobs * advantages
"""


@pytest.fixture
def write(project, guesser):
    """The check's times make it start with two ranks and one engine."""
    project.env["CUDA_VISIBLE_DEVICES"] = "5,6,7"
    project.write("run/check/metrics.jsonl", [{"sample_seconds": 1, "update_seconds": 9}])
    return lambda **trainer: write_slow_task(project, guesser, {}, **trainer)


def trainer_url(training):
    return re.search(r"The trainer is at (\S+),", training.stdout)[1]


def stop_with_nothing_running(training):
    url = trainer_url(training)

    def is_drained():
        return request(f"{url}/drain", {}).json["state"] == "drained"

    # The launcher has no move in mind, so it would call the drain off.
    launcher = training.process
    launcher.send_signal(signal.SIGSTOP)
    try:
        wait_for(is_drained)
        request(f"{url}/stop", {})
    finally:
        launcher.send_signal(signal.SIGCONT)
    training.ends_with(1)


def test_slow_sampling_gets_a_gpu_from_the_trainer_and_no_rollout_is_lost(project, write):
    write(max_staleness=1, overwrite=True)
    training = start_training(project)
    until(training, lambda: splits(project).count((1, 2)) >= 2)
    stop_with_nothing_running(training)

    [move] = moves(project)
    step = move["step"]
    assert step % 2 == 0
    assert splits(project) == [(2, 1)] * step + [(1, 2)] * (len(splits(project)) - step)
    assert f"Step {step}: moving from 2 ranks and 1 engine to 1 rank and 2 engines" in training.stderr
    before, after = sampled_on(project)[: ROLLOUTS_PER_STEP * step], sampled_on(project)[ROLLOUTS_PER_STEP * step :]
    assert (set(before), set(after)) == ({"7"}, {"6", "7"})
    assert_nothing_lost(project)
    # The new replicas sample from the trained weights.
    assert [row["logprob_abs_diff"] < 1e-3 for row in step_rows(project) if row["step"] == step + 1] == [True]
    assert "restarting" not in training.stderr and "WARNING" not in training.stderr


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_move_loses_nothing(project, write):
    write()
    training = start_training(project)
    until(training, lambda: moves(project))
    processes = training.descendants()
    training.process.kill()
    wait_for(lambda: not alive(processes))
    step = moves(project)[0]["step"]

    start_training(project, f"+max_steps={step + 2}").ends_with(0)
    assert splits(project) == [(2, 1)] * step + [(1, 2)] * 2
    assert_nothing_lost(project)


@pytest.mark.slow
def test_a_split_on_which_the_trainer_fails_is_left_for_good(project, write):
    project.write("hungry.py", HUNGRY_LOSS)
    write(loss="hungry.py:loss")
    training = start_training(project)
    until(training, lambda: len(moves(project)) == 2 and len(splits(project)) > moves(project)[0]["step"] + 16)
    training.process.terminate()
    training.process.wait(120)
    assert [move["outcome"] for move in moves(project)] == ["failed", "return"]
    assert set(splits(project)) == {(2, 1)}
    assert re.search("No step was trained with 1 rank and 2 engines: .*out of memory", training.stderr)
