"""Groups of a simulator's episodes to mini-batches of transitions with advantages."""

import math
import zlib

import numpy

from ng_core.protocol.arrays import Array, Arrays
from ng_core.protocol.episode import Episode, Transitions
from trainer_server.data.batching import checked, groups_in
from trainer_server.data.bulk import join_bulk
from trainer_server.data.table import MiniBatch
from trainer_server.objectives.advantages import GAE, Estimator
from trainer_server.objectives.config import ObjectiveConfig


def mini_batches(tasks: list[list[Episode]], estimate: Estimator, config: ObjectiveConfig) -> list[MiniBatch]:
    assert config.embodied
    options = config.embodied
    groups = groups_in(tasks)
    payloads = [t.payload for group in groups for t in group if isinstance(t.payload, Transitions)]
    parts = [payload.read() for payload in payloads]
    table = {name: numpy.concatenate([part[name] for part in parts]) for name in parts[0]}
    table |= join_bulk(payloads)
    lengths = [len(part["reward"]) for part in parts]
    table["instruction"] = numpy.array([payload.instruction for payload in payloads], object).repeat(lengths)
    if config.advantage == GAE:
        advantages = gae(table, options.discount, options.gae_lambda, options.reward_scale)
        table["target"] = (advantages + table["value"]).astype(numpy.float32)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    else:
        # To an estimator, a trajectory is one turn, and its transitions are that turn's tokens.
        remaining = iter(lengths)
        sizes = [[[next(remaining)] for _ in group] for group in groups]
        returns = [[[trajectory.reward * options.reward_scale] for trajectory in group] for group in groups]
        found = checked(estimate(returns, sizes), sizes, config.advantage)
        advantages = numpy.repeat([turns[0] for group in found for turns in group], lengths)
    table["advantage"] = advantages.astype(numpy.float32)
    # Seeded by the data, so that there is no random state to save.
    dice = numpy.random.default_rng(zlib.crc32(table["logprob"].data))
    count = len(advantages)
    pieces = math.ceil(count / options.mini_batch_size)
    epochs = (numpy.array_split(dice.permutation(count), pieces) for _ in range(options.epochs))
    return [MiniBatch(table, rows) for epoch in epochs for rows in epoch]


def gae(table: Arrays, discount: float, decay: float, reward_scale: float) -> Array:
    """Every trajectory ends in a termination, after which nothing comes, or a truncation with its `final_value`."""
    ended = table["terminated"] | table["truncated"]
    following = numpy.where(ended, table["final_value"] * ~table["terminated"], numpy.roll(table["value"], -1))
    advantages = (reward_scale * table["reward"] + discount * following - table["value"]).tolist()
    for at in reversed(numpy.flatnonzero(~ended).tolist()):
        advantages[at] += discount * decay * advantages[at + 1]
    return numpy.array(advantages)
