"""Samples to micro-batches in which tokens that several sequences start with stand once. No tensors, no I/O."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from trainer_server.data.batching import Sample


@dataclass(frozen=True)
class Branch:
    """Tokens `start` to `end` of a pack, which follow the tokens at `ancestors`."""

    ancestors: list[int]
    start: int
    end: int


@dataclass
class Pack:
    """A prefix tree laid out in one row, depth first."""

    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    # For each token with loss, sample by sample, the place in the row that predicts it.
    predictors: list[int] = field(default_factory=list)


def packs(samples: list[Sample], budget: int | None) -> Iterator[Pack]:
    """Packs of up to `budget` tokens, though a longer sequence stays whole. Without one, a pack is one sequence."""
    pack, previous, path = Pack(), list[int](), list[int]()
    # In this order a sequence shares the most with the one just before it.
    for ids, sample in sorted(((s.ids[: s.positions[-1]], s) for s in samples), key=lambda pair: pair[0]):
        shared = _common_length(previous, ids)
        if pack.samples and (budget is None or (shared < len(ids) and len(pack.ids) + len(ids) - shared > budget)):
            yield pack
            pack, shared = Pack(), 0
        branch = Branch(path[:shared], len(pack.ids), len(pack.ids) + len(ids) - shared)
        previous, path = ids, [*branch.ancestors, *range(branch.start, branch.end)]
        pack.ids += ids[shared:]
        pack.positions += range(shared, len(ids))
        pack.branches += [branch] if branch.end > branch.start else []
        pack.samples.append(sample)
        pack.predictors += [path[position - 1] for position in sample.positions]
    if pack.samples:
        yield pack


def _common_length(first: list[int], second: list[int]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
