"""A pack's tokens with loss, on the device, in stretches whose logits fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy
import torch

from ng_core.modeling.devices import to_device
from ng_core.modeling.masks import stacked
from ng_core.protocol.arrays import Array
from trainer_server.backends.common.grammar_masks import GrammarMasks
from trainer_server.backends.common.packing import Pack
from trainer_server.data.batching import TrainingSample


@dataclass(frozen=True)
class Rows:
    """Rows of logits, each with the id that is scored in it. Tokens of sequences that are alike so far share one."""

    # Both are [row]. The states are indexes into the micro-batch's `places`.
    states: torch.Tensor
    ids: torch.Tensor
    # [row, 1], or None if all are 1.
    temperatures: torch.Tensor | None
    # [token]: the row of each.
    of_tokens: torch.Tensor
    # [row, byte]: what a grammar allowed. None if every token was drawn freely.
    masks: torch.Tensor | None
    # [row, id]: what top-p and top-k left, filled up with repeats, or -1 for all. None if they cut nothing.
    kept_ids: torch.Tensor | None


@dataclass(frozen=True)
class Stretch:
    """Whole sequences, as the objective takes them. It has several `rows` only if it is one long sequence."""

    samples: list[TrainingSample]
    rows: list[Rows]
    # Each is [token], for the tokens with loss.
    sampler_logprobs: torch.Tensor
    advantages: torch.Tensor
    weights: torch.Tensor
    temperatures: torch.Tensor
    versions: torch.Tensor
    value_targets: torch.Tensor | None

    @property
    def lengths(self) -> list[int]:
        return [len(sample.positions) for sample in self.samples]


class MicroBatch:
    def __init__(
        self, pack: Pack, device: torch.device, max_rows: int, counts: bool = True, masks: GrammarMasks | None = None
    ) -> None:
        """One that does not count only keeps its rank in step with the others."""
        self._grammar_masks = masks
        # Each distinct mask has a number. 0 stands for none.
        self._mask_numbers: dict[bytes | None, int] = {None: 0}
        self._kept_numbers: dict[tuple[int, ...], int] = {(-1,): 0}
        self.pack = pack
        self.counts = counts
        self._device = device
        places = numpy.unique(numpy.concatenate(pack.predictors))
        # Of the tokens that predict one with loss.
        self.places = self._on_device(places)
        self.stretches = []
        for numbers in _runs_of([len(predictors) for predictors in pack.predictors], max_rows):
            states = places.searchsorted(numpy.concatenate([pack.predictors[number] for number in numbers]))
            self.stretches.append(self._stretch([pack.samples[number] for number in numbers], states, max_rows))

    def _stretch(self, samples: list[TrainingSample], states: Array, max_rows: int) -> Stretch:
        def joined(name: str) -> Array:
            return numpy.fromiter(chain.from_iterable(getattr(sample, name) for sample in samples), numpy.float64)

        lengths = [len(sample.positions) for sample in samples]
        ids = [sample.ids[position] for sample in samples for position in sample.positions]
        columns = [joined("logprobs"), joined("advantages"), joined("temperatures")]
        limits = [self._numbers_of_masks(samples), self._numbers_of_kept(samples)]
        tokens = numpy.stack([states, ids, columns[2], *limits], axis=1)
        columns.append(numpy.repeat([sample.weight if self.counts else 0.0 for sample in samples], lengths))
        versions: Array = numpy.repeat([sample.version for sample in samples], lengths)
        rows = [self._rows(tokens[start : start + max_rows]) for start in range(0, len(tokens), max_rows)]
        sampler_logprobs, advantages, temperatures, weights = self._on_device(numpy.stack(columns, dtype=numpy.float32))
        value_targets = self._on_device(joined("value_targets")).float() if samples[0].value_targets else None
        return Stretch(
            samples, rows, sampler_logprobs, advantages, weights, temperatures, self._on_device(versions), value_targets
        )

    def _numbers_of_masks(self, samples: list[TrainingSample]) -> Array:
        if not any(sample.grammars for sample in samples):
            return numpy.zeros(sum(len(sample.positions) for sample in samples))
        assert self._grammar_masks
        numbers = self._mask_numbers
        masks = chain.from_iterable(map(self._grammar_masks.of, samples))
        return numpy.array([numbers.setdefault(mask, len(numbers)) for mask in masks])

    def _masks(self, numbers: Array) -> torch.Tensor | None:
        if not numbers.any():
            return None
        known = [mask for mask in self._mask_numbers if mask]
        known.insert(0, b"\xff" * len(known[0]))
        return stacked([known[int(number)] for number in numbers], self._device)

    def _numbers_of_kept(self, samples: list[TrainingSample]) -> Array:
        if not any(sample.kept_ids for sample in samples):
            return numpy.zeros(sum(len(sample.positions) for sample in samples))
        numbers = self._kept_numbers
        every = chain.from_iterable(sample.kept_ids or [None] * len(sample.positions) for sample in samples)
        return numpy.array([numbers.setdefault(tuple(ids), len(numbers)) if ids else 0 for ids in every])

    def _kept_ids(self, numbers: Array) -> torch.Tensor | None:
        if not numbers.any():
            return None
        known = list(self._kept_numbers)
        rows = [known[int(number)] for number in numbers]
        width = max(map(len, rows))
        return self._on_device(numpy.array([ids + ids[:1] * (width - len(ids)) for ids in rows], numpy.int64))

    def _rows(self, tokens: Array) -> Rows:
        distinct, of_tokens = numpy.unique(tokens, axis=0, return_inverse=True)
        states, ids = self._on_device(distinct[:, :2].T.astype(numpy.int64, order="C"))
        temperatures = None if (distinct[:, 2] == 1).all() else self._on_device(distinct[:, 2:3].astype(numpy.float32))
        limits = (self._masks(distinct[:, 3]), self._kept_ids(distinct[:, 4]))
        return Rows(states, ids, temperatures, self._on_device(of_tokens.reshape(-1)), *limits)

    def _on_device(self, array: Array) -> torch.Tensor:
        return to_device(torch.from_numpy(array), self._device)


@dataclass(frozen=True)
class MicroBatches:
    """Each is made ready when it is asked for, while the device still works on the one before."""

    # With whether each counts.
    packs: list[tuple[Pack, bool]]
    device: torch.device
    max_rows: int
    masks: GrammarMasks

    def __len__(self) -> int:
        return len(self.packs)

    def __iter__(self) -> Iterator[MicroBatch]:
        return (MicroBatch(pack, self.device, self.max_rows, counts, self.masks) for pack, counts in self.packs)


def _runs_of(lengths: list[int], limit: int) -> list[list[int]]:
    """The indexes in order, in runs whose lengths add up to the limit at most, or that have only one."""
    runs: list[list[int]] = []
    total = limit
    for index, length in enumerate(lengths):
        if total + length > limit:
            runs.append([])
            total = 0
        runs[-1].append(index)
        total += length
    return runs
