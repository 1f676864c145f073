"""Groups of episodes to mini-batches of weighted samples. With the back end, this alone looks inside a payload."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import dropwhile

from ng_core.protocol.episode import Episode, Trajectory, Transitions, Turn
from ng_core.protocol.errors import UsageError
from ng_core.protocol.prompt import PlacedPicture
from trainer_server.data.trainable import untrainable_reply
from trainer_server.objectives.advantages import NEED_A_GROUP, Estimator, Table, discounted
from trainer_server.objectives.config import ObjectiveConfig
from trainer_server.policy_config import PolicyConfig


@dataclass(frozen=True, eq=False)
class TrainingSample:
    """A sequence. The four lists after `ids` have an entry for each token with loss."""

    group: int
    ids: list[int]
    positions: list[int]
    logprobs: list[float]
    temperatures: list[float]
    advantages: list[float]
    # Each token's share of its mini-batch's loss, so that a back end only sums, however it splits or skips.
    weight: float = 1
    # Of the weights that sampled its oldest token with loss.
    version: int = -1
    # Each reply that was sampled under a grammar: its start and end in `ids`, and that grammar.
    grammars: list[tuple[int, int, str]] = field(default_factory=list)
    pictures: list[PlacedPicture] = field(default_factory=list)
    # These have an entry for each token with loss, or none at all. The first is what top-p and top-k left to draw from.
    kept_ids: list[list[int] | None] = field(default_factory=list)
    value_targets: list[float] = field(default_factory=list)


def mini_batches(
    tasks: list[list[Episode]], estimate: Estimator, config: ObjectiveConfig
) -> list[list[TrainingSample]]:
    """`tasks` has the episodes of each task."""
    groups = [[_penalised(trajectory, config) for trajectory in group] for group in groups_in(tasks)]
    returns = [_returns(group, config) for group in groups]
    tokens = [[[turn.end - turn.start for turn in t.turns] for t in group] for group in groups]
    advantages = checked(estimate(returns, tokens), tokens, config.advantage)
    batches: list[list[list[TrainingSample]]] = [[] for _ in range(config.mini_batches)]
    # Dealt in a mixed order, because sources and roles come in turns.
    order = random.Random(0).sample(range(len(groups)), len(groups)) if len(batches) > 1 else range(len(groups))
    for place, number in enumerate(order):
        pairs = zip(groups[number], advantages[number], strict=True)
        for trajectory, of_turns in pairs:
            if not (config.mask_cut_replies and trajectory.is_cut):
                samples = list(_samples(number, trajectory, of_turns, config))
                batches[place * len(batches) // len(groups)].append(samples)
    return [_weighted(batch, config) for batch in batches if batch]


def groups_in(tasks: list[list[Episode]]) -> list[list[Trajectory]]:
    """A group is the trajectories of one task and role that have something to learn from."""
    by_key: dict[tuple[int, str], list[Trajectory]] = defaultdict(list)
    for task, episodes in enumerate(tasks):
        for trajectory in (trajectory for episode in episodes for trajectory in episode.trajectories):
            if trajectory.turns or isinstance(trajectory.payload, Transitions):
                by_key[task, trajectory.role].append(trajectory)
    return list(by_key.values())


def all_equal(trajectories: Iterable[Trajectory]) -> bool:
    """Whether, within each role, all have the same rewards to learn from, however many turns came before the first."""
    distinct = {(t.role, *dropwhile(lambda reward: reward == 0, _rewards(t))) for t in trajectories}
    return len(distinct) == len({role for role, *_ in distinct})


def sampling_problem(episode: Episode, config: PolicyConfig) -> str | None:
    for trajectory in episode.trajectories:
        if trajectory.payload is None:
            return "its model gives no token ids"
        if isinstance(trajectory.payload, Transitions) != bool(config.embodied):
            return f"its episodes hold {trajectory.payload.type}, which does not fit the trainer's `embodied`"
        for turn in trajectory.turns:
            if problem := untrainable_reply(turn):
                return problem
    return None


def versions_in(episode: Episode) -> list[int]:
    """The weight version of each sampled token, or the versions that acted in a simulator."""
    sequences = (sequence for trajectory in episode.trajectories for sequence in trajectory.sequences)
    acted = [v for t in episode.trajectories if isinstance(t.payload, Transitions) for v in t.payload.versions]
    return acted + [version for s in sequences for turn in s.turns for version in s.versions[turn.start : turn.end]]


def _penalised(trajectory: Trajectory, config: ObjectiveConfig) -> Trajectory:
    if not config.overlong_penalty:
        return trajectory
    *earlier, last = _rewards(trajectory)
    penalty = config.overlong_penalty.of(sum(turn.end - turn.start for turn in trajectory.turns))
    return trajectory.model_copy(update={"turn_rewards": [*earlier, last - penalty]})


def _returns(group: list[Trajectory], config: ObjectiveConfig) -> list[list[float]]:
    # Discounting alone would make such a group differ by length, and dividing by its std would blow that up.
    if config.advantage in NEED_A_GROUP and all_equal(group):
        return [[sum(_rewards(trajectory))] * len(trajectory.turns) for trajectory in group]
    own = config.turn_discount
    return [discounted(_rewards(t), t.turn_discount if own is None else own) for t in group]


def _rewards(trajectory: Trajectory) -> list[float]:
    return trajectory.turn_rewards or [*(0.0 for _ in trajectory.turns[1:]), trajectory.reward]


def checked(advantages: Table, like: list[list[list[int]]], name: str) -> Table:
    try:
        table = [[[float(value) for value in turns] for turns in group] for group in advantages]
    except (TypeError, ValueError):
        table = []
    if [list(map(len, group)) for group in table] != [list(map(len, group)) for group in like]:
        raise UsageError(f"advantage: {name} must return a number for each turn, nested like its first argument")
    if not all(math.isfinite(value) for group in table for turns in group for value in turns):
        raise UsageError(f"advantage: {name} gave a number that is not finite")
    return table


def _samples(
    group: int, trajectory: Trajectory, advantages: list[float], config: ObjectiveConfig
) -> Iterator[TrainingSample]:
    earned = {id(turn): advantage for turn, advantage in zip(trajectory.turns, advantages, strict=True)}
    for sequence in filter(lambda sequence: sequence.turns, trajectory.sequences):
        positions: list[int] = []
        temperatures: list[float] = []
        values: list[float] = []
        for turn in sequence.turns:
            length = turn.end - turn.start
            positions += range(turn.start, turn.end)
            temperatures += [turn.temperature] * length
            values += [config.reward_coefficient * earned[id(turn)]] * length
        logprobs = [sequence.logprobs[at] for at in positions]
        if teacher := sequence.teacher_logprobs:
            # In expectation, this is the gradient of each token's KL divergence from the teacher.
            gains = (teacher[at] - sequence.logprobs[at] for at in positions)
            values = [value + config.teacher_coefficient * gain for value, gain in zip(values, gains, strict=True)]
        kept_ids: list[list[int] | None] = []
        if any(turn.kept for turn in sequence.turns):
            kept_ids, logprobs = _within_kept(sequence.turns, logprobs)
        version = min(sequence.versions[turn.start] for turn in sequence.turns)
        grammars = [(turn.start, turn.end, turn.grammar) for turn in sequence.turns if turn.grammar]
        yield TrainingSample(
            group,
            sequence.ids,
            positions,
            logprobs,
            temperatures,
            values,
            version=version,
            grammars=grammars,
            pictures=sequence.pictures,
            kept_ids=kept_ids,
        )


def _within_kept(turns: list[Turn], logprobs: list[float]) -> tuple[list[list[int] | None], list[float]]:
    """Return what each token was drawn from, and its log-prob among those alone."""
    kept_ids: list[list[int] | None] = []
    log_masses: list[float] = []
    for turn in turns:
        length = turn.end - turn.start
        kept_ids += turn.kept.ids if turn.kept else [None] * length
        log_masses += turn.kept.log_masses if turn.kept else [0.0] * length
    return kept_ids, [logprob - log_mass for logprob, log_mass in zip(logprobs, log_masses, strict=True)]


def _weighted(trajectories: list[list[TrainingSample]], config: ObjectiveConfig) -> list[TrainingSample]:
    counts = [sum(len(sample.positions) for sample in samples) for samples in trajectories]
    if config.average == "token":
        divisors = [sum(counts)] * len(counts)
    elif config.average == "sequence":
        divisors = [count * len(counts) for count in counts]
    else:
        divisors = [config.average_length * len(counts)] * len(counts)
    return [
        replace(sample, weight=1 / divisor)
        for samples, divisor in zip(trajectories, divisors, strict=True)
        for sample in samples
    ]
