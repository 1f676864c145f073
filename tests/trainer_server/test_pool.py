"""Admission and data order, with rollouts whose timing and rewards the test decides."""

import asyncio
import json
from collections import Counter
from types import SimpleNamespace

import pytest

from ng_core.protocol.episode import Episode, Trajectory
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, RunError, UsageError
from trainer_server.config import TrainerConfig
from trainer_server.data.mixer import SourceMixer, remixed
from trainer_server.data.pool import RolloutPool
from trainer_server.data.rollouts import Outcome


class Scene:
    """`script` gives a task's rewards, where None is a failure, and the steps that it takes."""

    def __init__(self, script=lambda task: ([0, 1], 0), state=None, version=0, task_of=lambda draw: draw, **fields):
        config = TrainerConfig(model_server="m", sources={"a": {}}, groups_per_step=2, group_size=2, **fields)
        source = SimpleNamespace(name="a", config=config.source("a"), task_of=task_of, train=range(5))
        self.script, self.version, self.admitted_at = script, version, {}
        self.pool = RolloutPool(config, {"a": source}, self, version, state)

    async def of_task(self, source, task, count, draw):
        self.admitted_at[task] = self.version
        rewards, steps = self.script(task)
        while self.version < self.admitted_at[task] + steps:
            await asyncio.sleep(0)
        scored = [reward for reward in rewards if reward is not None]
        episodes = [Episode(trajectories=[Trajectory(role="p", reward=reward, payload=None)]) for reward in scored]
        errors = [MeshError(ErrorType("bug"), "a bug", server="env")] * (len(rewards) - len(scored))
        return Outcome(source, [{"reward": reward} for reward in scored], episodes, errors, count - len(rewards))

    def train(self, steps, of=100):
        async def go():
            for step in range(steps):
                batch = await self.pool.next_batch(of - step)
                await asyncio.sleep(0)
                self.version += 1
                self.pool.release(*batch.groups)
                yield [draw.number for draw in batch.groups]

        async def collect():
            return [tasks async for tasks in go()]

        return asyncio.run(collect())


@pytest.mark.parametrize("bound", [0, 1, 3])
def test_no_group_is_admitted_more_than_the_bound_ahead_or_beyond_the_last_step(bound):
    scene = Scene(max_staleness=bound)
    ages = [step - scene.admitted_at[task] for step, tasks in enumerate(scene.train(8, of=8)) for task in tasks]
    assert (max(ages), len(scene.admitted_at)) == (bound, 16)


def test_a_task_that_takes_five_steps_is_still_trained_on():
    steps = Scene(lambda task: ([0, 1], 5 if task == 0 else 0), max_staleness=2).train(9)
    assert [step for step, tasks in enumerate(steps) if 0 in tasks] in ([5], [6], [7])


def test_a_resume_at_version_40_brings_no_burst_and_skips_no_task():
    first = Scene(lambda task: ([0, 1], 99 if task == 77 else 0), max_staleness=1)
    trained = [task for tasks in first.train(40) for task in tasks]
    second = Scene(state=first.pool.state(), version=40, max_staleness=1)
    trained += second.train(1)[0]
    assert list(second.admitted_at) == [77, 81, 82, 83]
    assert sorted(trained) == list(range(82))


def test_failed_too_long_and_filtered_groups_give_their_slots_back():
    rewards = {0: [None, None], 1: [], 2: [1, 1], 3: [0, 0]}
    scene = Scene(lambda task: (rewards.get(task, [0, 1]), 0), max_refills=1, max_failure_rate=0.4)
    assert scene.train(2) == [[3, 4], [5, 6]]
    assert scene.pool.state() == {"drawn": {"a": 7}, "open": []}


@pytest.mark.parametrize("rewards", [[None, None], [None, 1]])
def test_too_many_failures_stop_the_run_with_the_first_cause(rewards):
    with pytest.raises(RunError, match=r"above max_failure_rate \(0.25\). The first: env: a bug"):
        Scene(lambda task: (rewards, 0)).train(1)


def test_a_group_with_a_failed_rollout_is_not_trained_on():
    assert Scene(lambda task: ([1, None] if task == 1 else [0, 1], 0), version=4).train(2) == [[0, 2], [3, 4]]
    with pytest.raises(RunError, match=r"32 groups in a row had a failed rollout.*env: a bug"):
        Scene(lambda task: ([1, None], 0), max_failure_rate=0.6).train(1)


@pytest.mark.parametrize("bound", [0, 1])
def test_the_tasks_of_a_step_that_an_outage_stopped_are_drawn_again(bound):
    first = Scene(lambda task: ([None, None] if task >= 4 else [0, 1], 0), max_staleness=bound)
    with pytest.raises(RunError, match="max_failure_rate"):
        first.train(9)
    second = Scene(state=first.pool.state(), version=first.version, max_staleness=bound)
    assert first.version == 2
    assert sorted(task for tasks in second.train(4, of=4) for task in tasks) == list(range(4, 12))


def test_one_bad_task_does_not_stop_a_resumed_run():
    assert Scene(lambda task: ([None, None] if task == 0 else [0, 1], 0), version=2).train(1) == [[1, 2]]


def test_a_source_whose_prompts_are_all_too_long_is_refused():
    with pytest.raises(UsageError, match="10 prompts in a row were too long"):
        Scene(lambda task: ([], 0)).train(1)


def test_sources_are_mixed_by_weight_in_every_stretch():
    order = SourceMixer({"a": 3, "b": 1}, None)
    assert [Counter(order.next_group().source for _ in range(4)) for _ in range(5)] == [{"a": 3, "b": 1}] * 5


def test_after_a_change_of_sources_none_has_to_catch_up():
    state = remixed({"drawn": {"a": 90, "gone": 10}, "open": [[9, "gone"]]}, kept={"a"})
    order = SourceMixer({"a": 1, "new": 1}, state)
    drawn = [order.next_group() for _ in range(4)]
    assert [(group.source, group.number) for group in drawn] == [("a", 90), ("new", 0), ("a", 91), ("new", 1)]


def test_draws_that_are_passed_over_cost_a_source_nothing_of_its_share():
    order = SourceMixer({"a": 1, "b": 1}, None)
    drawn = [order.next_group(lambda group: group.source == "a" and group.number % 10) for _ in range(20)]
    assert Counter(group.source for group in drawn) == {"a": 10, "b": 10}


def curriculum(**fields):
    """Of ten tasks, four are always solved and four never."""
    rewards = [[1, 1]] * 4 + [[0, 0]] * 4 + [[0, 1]] * 2
    return Scene(lambda task: (rewards[task], 0), task_of=lambda draw: draw % 10, flat_task_rate=0.1, **fields)


def test_tasks_that_are_always_or_never_solved_are_drawn_less_often_but_still_drawn():
    tasks = Counter(draw % 10 for step in curriculum().train(400, of=400) for draw in step)
    assert set(tasks) == set(range(10))
    assert sum(tasks[task] for task in range(8)) / 8 == pytest.approx(0.1 * tasks[9], rel=0.3)


@pytest.mark.parametrize("refills", [0, 2])
def test_such_drawing_resumes_exactly(refills):
    first = curriculum(max_refills=refills)
    steps = first.train(7)
    state = json.loads(json.dumps(first.pool.state()))
    steps += curriculum(max_refills=refills, state=state, version=7).train(20)
    assert steps == curriculum(max_refills=refills).train(27)
