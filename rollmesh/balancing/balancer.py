"""Whether GPUs should move between a trainer and its sampler. No I/O.

A move is forecast as if twice the devices halved the time. That is too hopeful, so each is judged by what it brings.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from ng_core.config.moves import Estimate, Move
from ng_core.config.splits import Split
from ng_core.protocol.training import LoadReport, StepLoad

# No choice rests on fewer steps. The number doubles whenever a move goes against the one before.
_MIN_STEPS = 5
# A choice looks back over at most this many times the least number of steps.
_MEMORY = 4
# A gain counts only as far as it lies this many standard errors above the noise.
_STANDARD_ERRORS = 3
# The share of a step's time that a move must promise, and the share that a finished one must have changed it by.
_MIN_GAIN = 0.1
_MIN_EFFECT = 0.03
# After a move that did not help, the balance must shift by this factor before GPUs go that way again.
_NEW_LOAD = 1.5
_TINY_SECONDS = 1e-6


@dataclass(frozen=True)
class Proposal:
    move: Move
    # For the log.
    reason: str


def forecast(load: StepLoad, max_staleness: int, now: Split, then: Split) -> float:
    """Return the seconds that this step would have taken under another split."""
    slowdown = now.engines / then.engines
    learning = load.update_seconds * now.ranks / then.ranks + load.sync_seconds
    group = load.group_seconds + load.group_model_seconds * (slowdown - 1)
    # A group holds its place until it has been learnt from, and there are places for so many steps. With places for
    # one, the two times add up.
    turnover = (group + learning) / (max_staleness + 1)
    return max(learning, load.sampler_seconds * slowdown, turnover)


class Balancer:
    def __init__(self, splits: Sequence[Split], split: Split, moves: list[Move]) -> None:
        self._splits = splits
        self.split = split
        # Those that led to another split were made on another cluster.
        self.moves = moves if moves and moves[-1].target == split else []

    def make(self, move: Move) -> None:
        self.moves.append(move)
        self.split = move.target

    def observe(self, step: int, report: LoadReport) -> None:
        """Judge the last move, as far as the steps since allow."""
        move = self.moves[-1] if self.moves else None
        if move and move.outcome == "untried" and step > move.step:
            move.outcome = "running"
        if not (move and move.outcome == "running" and len(report.steps) >= self._min_steps):
            return
        move.seconds_after = self._latest_seconds(report)
        effect = _MIN_EFFECT * move.seconds_before.mean
        if _sure_loss(move) > effect:
            move.outcome = "slower"
        elif move.seconds_before.mean - move.seconds_after.mean > effect:
            move.outcome = "faster"
        else:
            move.outcome = "no faster"

    def retreat(self) -> Move | None:
        """Call this when the run has failed. Return the way back, if the last move may be the cause."""
        if not (self.moves and (move := self.moves[-1]).outcome == "untried"):
            return None
        move.outcome = "failed"
        return Move(step=move.step, source=move.target, target=move.source, outcome="return")

    def propose(self, report: LoadReport, max_steps: int, start_seconds: float) -> Proposal | None:
        """`start_seconds` is what the servers' last start took, up to the first step. A move would cost that again."""
        steps = report.steps[-_MEMORY * self._min_steps :]
        if report.drain_step is None or len(steps) < self._min_steps:
            return None
        usual = fmean(step.step_seconds for step in steps)
        cost = start_seconds + max(0.0, sum(seconds - usual for seconds in report.warm_up_seconds))
        # What each step that is left must gain to pay for it.
        break_even = cost / (max_steps - report.drain_step)
        balance = _estimate(map(_log_balance, steps))
        lessons = [move for move in self.moves if _still_holds(move, balance)]

        gains = {
            split: self._gain(steps, report.max_staleness, split)
            for split in self._splits
            if split != self.split and not any(_rules_out(move, self.split, split) for move in lessons)
        }
        best = max(gains, key=lambda split: _at_least(gains[split]), default=None)
        if best and _at_least(gains[best]) > max(_MIN_GAIN * usual, break_even):
            move = Move(
                step=report.drain_step,
                source=self.split,
                target=best,
                outcome="untried",
                seconds_before=self._latest_seconds(report),
                log_balance=balance.mean,
            )
            saving = f"that should save {gains[best].mean:.3g} s of the {usual:.3g} s that a step takes"
            return Proposal(move, f"{saving}, and costs about {cost:.0f} s")

        last = self.moves[-1] if self.moves else None
        if last and last.outcome == "slower" and last in lessons and _sure_loss(last) > break_even:
            move = Move(step=report.drain_step, source=self.split, target=last.source, outcome="return")
            return Proposal(move, "steps have been slower since the last move")
        return None

    @property
    def _min_steps(self) -> int:
        directions = [_direction(move.source, move.target) for move in self.moves]
        turns = sum(before != after for before, after in itertools.pairwise(directions))
        return _MIN_STEPS << turns

    def _latest_seconds(self, report: LoadReport) -> Estimate:
        """Only the steps next to a move are compared, because the load drifts."""
        return _estimate(step.step_seconds for step in report.steps[-self._min_steps :])

    def _gain(self, steps: list[StepLoad], max_staleness: int, split: Split) -> Estimate:
        now = self.split
        return _estimate(forecast(s, max_staleness, now, now) - forecast(s, max_staleness, now, split) for s in steps)


def _direction(source: Split, target: Split) -> int:
    """Return 1 if GPUs go to the sampler, and -1 if they go to the trainer."""
    return 1 if target.ranks < source.ranks else -1


def _log_balance(step: StepLoad) -> float:
    return math.log((step.group_model_seconds + _TINY_SECONDS) / (step.update_seconds + _TINY_SECONDS))


def _still_holds(move: Move, balance: Estimate) -> bool:
    """Whether this is a move that did not help, under a load that asks for it no more than it did then."""
    if move.outcome not in ("no faster", "slower"):
        return move.outcome == "failed"
    shift = _direction(move.source, move.target) * (balance.mean - move.log_balance)
    return _at_least(Estimate(shift, balance.stderr)) < math.log(_NEW_LOAD)


def _rules_out(move: Move, now: Split, split: Split) -> bool:
    direction = _direction(move.source, move.target)
    if move.outcome == "failed":
        # A side that lacked memory would lack it with fewer devices too.
        return split == move.target or _direction(move.target, split) == direction
    return _direction(now, split) == direction and _direction(move.source, split) == direction and split != move.source


def _sure_loss(move: Move) -> float:
    assert move.seconds_after
    stderr = math.hypot(move.seconds_before.stderr, move.seconds_after.stderr)
    return _at_least(Estimate(move.seconds_after.mean - move.seconds_before.mean, stderr))


def _estimate(values: Iterable[float]) -> Estimate:
    listed = list(values)
    mean = fmean(listed)
    variance = sum((value - mean) ** 2 for value in listed) / (len(listed) - 1)
    return Estimate(mean, math.sqrt(variance / len(listed)))


def _at_least(estimate: Estimate) -> float:
    return estimate.mean - _STANDARD_ERRORS * estimate.stderr
