"""The balancer, on simulated runs whose devices scale worse than it hopes."""

import itertools
import random
from dataclasses import dataclass, replace

import pytest

from ng_core.config.splits import Split
from ng_core.protocol.training import LoadReport, StepLoad
from rollmesh.balancing.balancer import Balancer

SPLITS = [Split(ranks, 8 - ranks) for ranks in range(1, 8)]
EVEN = Split(4, 4)
SAVE_EVERY = 10


@dataclass(frozen=True)
class Work:
    """A step's seconds on one device, and those that no device shortens."""

    sampling: float
    update: float
    tools: float = 0
    slowest_reply: float = 0
    fixed_update: float = 0
    max_staleness: int = 0

    def load(self, split, noise=lambda: 1):
        model = (self.sampling / split.engines + self.slowest_reply) * noise()
        update = (self.update / split.ranks + self.fixed_update) * noise()
        group = model + self.tools * noise()
        step = max(update, model, (group + update) / (self.max_staleness + 1))
        times = {"step_seconds": step, "update_seconds": update, "sync_seconds": 0, "group_seconds": group}
        return StepLoad(**times, group_model_seconds=model, sampler_seconds=min(step, model))

    def seconds(self, split):
        return self.load(split).step_seconds


def run(work, max_steps=200, *, start_seconds=20, warm_up=0, spread=0, seed=0, balancer=None):
    """Return the moves. `work` may be a function of the step."""
    balancer = balancer or Balancer(SPLITS, EVEN, [])
    chance = random.Random(seed)
    steps = []
    for step in range(1, max_steps):
        now = work(step) if callable(work) else work
        steps.append(now.load(balancer.split, lambda: chance.lognormvariate(0, spread)))
        if step % SAVE_EVERY:
            continue
        known = {"max_staleness": now.max_staleness, "drain_step": step, "is_draining": False}
        report = LoadReport(steps=steps, warm_up_seconds=[warm_up], **known)
        balancer.observe(step, report)
        if proposal := balancer.propose(report, max_steps, start_seconds):
            balancer.make(proposal.move)
            steps = []
    return balancer.moves


def ranks(moves):
    return [move.target.ranks for move in moves]


def any_work(chance):
    sampling, update = (10 ** chance.uniform(1, 2.5) for _ in range(2))
    return Work(
        sampling,
        update,
        tools=chance.choice([0, chance.uniform(0, 30)]),
        slowest_reply=chance.uniform(0, 0.1) * sampling,
        fixed_update=chance.uniform(0, 0.1) * update,
        max_staleness=chance.choice([0, 1, 3]),
    )


SEEDS = [range(15), pytest.param(range(15, 2000), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", SEEDS)
def test_noise_around_a_steady_load_never_makes_it_flap(seeds):
    for seed in seeds:
        chance = random.Random(seed)
        work = any_work(chance)
        moves = run(work, spread=chance.uniform(0, 0.4), seed=seed)
        left = [(move.source, move.target) for move in moves]
        assert len(set(left)) == len(left) <= 3, seed
        # It goes back only from a split that is truly worse.
        for before, move in itertools.pairwise(moves):
            assert move.target != before.source or work.seconds(move.target) < work.seconds(move.source), seed
        assert not moves or work.seconds(moves[-1].target) < 1.1 * work.seconds(EVEN), seed


@pytest.mark.parametrize("seeds", SEEDS)
def test_a_real_shift_is_followed_and_noise_before_it_is_not(seeds):
    for seed in seeds:
        chance = random.Random(seed)
        before = Work(40, 40, max_staleness=chance.choice([0, 1, 3]))
        after = replace(before, **{chance.choice(["sampling", "update"]): 800})
        moves = run(lambda step: before if step < 50 else after, 120, spread=0.2, seed=seed)  # noqa: B023
        assert 50 < moves[0].step <= 80, seed
        assert after.seconds(moves[-1].target) < 1.2 * min(map(after.seconds, SPLITS)), seed


def test_a_load_that_swings_is_followed_ever_less():
    moves = run(lambda step: Work(400, 20) if step // 40 % 2 else Work(20, 400), 1000)
    assert 2 <= len(moves) <= 5
    assert moves[-1].step < 400


def test_a_move_must_win_back_its_cost_in_the_steps_that_are_left():
    # A step takes 102.5 s, and would take 67.1 s.
    work = Work(400, 10)
    assert ranks(run(work, 20, start_seconds=350)) == [1]
    assert run(work, 20, start_seconds=360) == []
    assert run(work, 20, start_seconds=300, warm_up=170) == []
    assert ranks(run(work, 21, start_seconds=360)) == [1]


def test_the_times_add_up_without_overlap():
    assert run(Work(90, 30)) == []
    assert ranks(run(Work(90, 30, max_staleness=3))) == [2]


@pytest.mark.parametrize("max_staleness", [0, 1, 3])
def test_time_in_tools_draws_no_gpu_to_the_sampler(max_staleness):
    assert run(Work(10, 10, tools=400, max_staleness=max_staleness)) == []


def test_the_trainer_gets_gpus_while_tools_keep_rollouts_running_beside_it():
    assert ranks(run(Work(4, 80, tools=25, max_staleness=3))) == [7]


def test_a_move_that_did_not_help_is_undone_and_not_repeated_until_the_load_changes():
    long_replies = Work(0, 20, slowest_reply=50)
    moves = run(lambda step: long_replies if step < 500 else replace(long_replies, sampling=800), 600)
    assert [(move.target.ranks, move.outcome) for move in moves] == [(2, "slower"), (4, "return"), (1, "faster")]
    assert moves[-1].step > 500


def test_a_move_that_changed_nothing_stays_and_goes_no_further():
    splits = [Split(ranks, 64 - ranks) for ranks in range(1, 64)]
    work = Work(0, 0, slowest_reply=50, fixed_update=5)
    [move] = run(work, balancer=Balancer(splits, Split(32, 32), []))
    assert move.outcome == "no faster"


def test_a_split_that_failed_is_left_and_never_tried_again():
    work = Work(800, 10)
    balancer = Balancer(SPLITS, EVEN, [])
    assert (balancer.retreat(), ranks(run(work, 15, balancer=balancer))) == (None, [1])
    balancer.make(balancer.retreat())
    # As after a resume.
    balancer = Balancer(SPLITS, EVEN, balancer.moves)
    assert ranks(run(work, balancer=balancer)) == [1, 4, 2]
    assert balancer.retreat() is None
