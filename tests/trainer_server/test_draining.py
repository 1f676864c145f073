"""What the trainer does for a placement that follows the load: it measures its steps, and drains to a checkpoint."""

import asyncio

import pytest

from tests.trainer_server.test_pool import Scene
from trainer_server.config import TrainerConfig
from trainer_server.data.pool import Batch
from trainer_server.data.rollouts import Outcome
from trainer_server.drain import Drain
from trainer_server.load_meter import LoadMeter

SECONDS = {"step_seconds": 10, "sample_seconds": 0, "update_seconds": 9, "sync_seconds": 1}


def config(**fields):
    return TrainerConfig(model_server="m", sources={}, groups_per_step=2, **fields)


@pytest.mark.parametrize(("max_staleness", "asked_in", "checkpoint"), [(0, 4, 4), (1, 3, 4), (1, 4, 8), (3, 2, 8)])
def test_a_drain_leaves_no_group_running_and_none_unused(max_staleness, asked_in, checkpoint):
    # The third task's group is left out, and replaced.
    scene = Scene(lambda task: ([] if task == 2 else [0, 1], 0), max_staleness=max_staleness)
    drain = Drain(config(max_staleness=max_staleness, save_every=4))

    async def train():
        while scene.version != drain.step:
            batch = await scene.pool.next_batch(drain.steps_left(scene.version))
            if scene.version + 1 == asked_in:
                drain.begin(scene.version)
            scene.version += 1
            scene.pool.release(*batch.groups)

    asyncio.run(train())
    assert (scene.version, scene.pool.state()) == (checkpoint, {"drawn": {"a": 2 * checkpoint + 1}, "open": []})


def test_there_is_no_drain_at_the_end_of_a_run():
    drain = Drain(config(max_steps=20))
    assert (drain.earliest_step(9), drain.earliest_step(10)) == (10, None)


def batch():
    rows = [{"_ng_timings": {"seconds": 10, "model_seconds": seconds}} for seconds in (1, 4)]
    return Batch(seen=[Outcome(None, rows)], group_seconds=24)


@pytest.mark.parametrize(("max_staleness", "running", "expected"), [(0, 16, [16, 4, 4]), (2, 2, [12, 3, 2])])
def test_sampling_is_measured_although_the_trainer_did_not_wait_and_tools_are_left_out(
    max_staleness, running, expected
):
    assert list(LoadMeter(config(max_staleness=max_staleness)).add(batch(), SECONDS, running, 99).values()) == expected


def test_steps_in_which_sampling_starts_or_runs_out_are_not_reported():
    meter = LoadMeter(config(max_staleness=1))
    for step, steps_left in enumerate([99, 99, 99, 2, 1, 99, 99, 99]):
        meter.add(batch(), SECONDS | {"step_seconds": step}, 1, steps_left)
    assert (meter.warm_up_seconds, [load.step_seconds for load in meter.steps]) == ([0, 1], [2, 3, 7])
