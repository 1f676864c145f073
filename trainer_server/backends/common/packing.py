"""Samples to micro-batches in which tokens that several sequences start with stand once. No tensors, no I/O."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ng_core.protocol.prompt import prefix_keys
from trainer_server.data.batching import TrainingSample


@dataclass
class Pack:
    """A prefix tree laid out in one row, depth first. So the token at `q` follows that at `k` if `k <= q < ends[k]`."""

    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    # For each token, the place after the last of those that follow it.
    ends: list[int] = field(default_factory=list)
    # Where each stretch begins in which every token follows the one before it.
    branch_starts: list[int] = field(default_factory=list)
    # For each of those, a sample that has its tokens.
    branch_samples: list[TrainingSample] = field(default_factory=list)
    samples: list[TrainingSample] = field(default_factory=list)
    # For each sample and each of its tokens with loss, the place in the row that predicts it.
    predictors: list[list[int]] = field(default_factory=list)

    def close(self, places: list[int]) -> None:
        """Say that no token that is yet to come follows these."""
        for place in places:
            self.ends[place] = len(self.ids)


def packs(samples: list[TrainingSample], budget: int | None) -> Iterator[Pack]:
    """Packs of up to `budget` tokens, though a longer sequence stays whole. Without one, a pack is one sequence."""
    pack = Pack()
    # The last sequence's keys, and their places in the pack.
    previous: list[int] = []
    path: list[int] = []
    # In this order a sequence shares the most with the one just before it.
    keyed = ((prefix_keys(sample.ids[: sample.positions[-1]], sample.pictures), sample) for sample in samples)
    for keys, sample in sorted(keyed, key=lambda pair: pair[0]):
        ids = sample.ids[: len(keys)]
        shared = _common_length(previous, keys)
        new_tokens = len(ids) - shared
        is_full = budget is None or (new_tokens > 0 and len(pack.ids) + new_tokens > budget)
        if pack.samples and is_full:
            pack.close(path)
            yield pack
            pack = Pack()
            path = []
            shared = 0
        pack.close(path[shared:])
        start = len(pack.ids)
        added = len(ids) - shared
        previous = keys
        path = [*path[:shared], *range(start, start + added)]
        pack.ids += ids[shared:]
        pack.positions += range(shared, len(ids))
        pack.ends += [0] * added
        if added:
            pack.branch_starts.append(start)
            pack.branch_samples.append(sample)
        pack.samples.append(sample)
        pack.predictors.append([path[position - 1] for position in sample.positions])
    if pack.samples:
        pack.close(path)
        yield pack


def _common_length(first: list[int], second: list[int]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
