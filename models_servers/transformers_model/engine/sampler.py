"""Drawing tokens from logits, on the device and without waiting for it.

A token is drawn by the Gumbel-max trick in two stages: a block of the vocabulary, and then a token in that block. The
noise is a hash of the request's seed and the token's number, so nothing else in the batch affects it, and rounding
changes a draw only where two candidates all but tie. Two stages need noise for about a hundredth of the vocabulary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from models_servers.tokens.engine import GenerationRequest, Token
from ng_core.modeling.compiling import compiled_when_called
from ng_core.modeling.devices import to_device

_BLOCK = 128
# SplitMix64's constants, as signed integers.
_STEP, _FIRST_FACTOR, _SECOND_FACTOR = (c - 2**64 for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class SamplingInput(NamedTuple):
    """This goes with one row of logits."""

    params: GenerationRequest
    seed: int
    # Of the token in its reply.
    number: int


@dataclass(frozen=True)
class SampledTokens:
    """One step's tokens. The `ids` are on the device, and the rest is on its way to the host."""

    ids: torch.Tensor  # [row]
    # Both are [row, 1 + alternatives]: the token that was drawn, and then the likeliest ones.
    _host_ids: torch.Tensor
    _host_logprobs: torch.Tensor
    _wait: Callable[[], object]

    def tokens(self, batch: list[GenerationRequest], version: int) -> list[Token]:
        self._wait()
        rows = zip(batch, self._host_ids.tolist(), self._host_logprobs.tolist(), strict=True)
        return [
            Token(ids[0], values[0], version, _possible(ids[1:], values[1 : 1 + params.top_logprobs]))
            for params, ids, values in rows
        ]


class Sampler:
    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self._device = device
        self.is_compiled = False
        blocks = math.ceil(vocabulary / _BLOCK)
        # One for each block, and then for each place in a block.
        self._counters = to_device(_mixed(torch.arange(1, blocks + _BLOCK + 1) * _STEP), device)
        self._compiled_sample = compiled_when_called(_sample)

    def __call__(self, logits: torch.Tensor, inputs: list[SamplingInput]) -> SampledTokens:
        """The logits are [row, vocabulary]."""
        batch = [row.params for row in inputs]
        keys = to_device(torch.tensor([(row.seed + row.number * _STEP) % 2**63 for row in inputs]), self._device)
        temperatures = self._column([params.temperature or 1 for params in batch])
        # One row would be compiled anew, in the middle of someone's reply.
        ids, normalizers = self.sample(logits, temperatures, keys, self.is_compiled and len(inputs) > 1)
        if cut := [
            row for row, params in enumerate(batch) if params.temperature and (params.top_p < 1 or params.top_k)
        ]:
            rows = to_device(torch.tensor(cut), self._device)
            kept = self._truncated(logits[rows], temperatures[rows], [batch[row] for row in cut])
            ids[rows] = self.sample(kept, temperatures[rows], keys[rows], is_compiled=False)[0]
        if any(params.temperature == 0 for params in batch):
            ids = torch.where(
                self._column([params.temperature for params in batch])[:, 0] > 0, ids, logits.argmax(dim=1)
            )
        reported = ids[:, None]
        if alternatives := min(max(params.top_logprobs for params in batch), logits.shape[1]):
            reported = torch.cat([reported, logits.topk(alternatives, dim=1).indices], dim=1)
        logprobs = logits.gather(1, reported).float() / temperatures - normalizers[:, None]
        if self._device.type != "cuda":
            return SampledTokens(ids, reported, logprobs, lambda: None)
        # These copies go to pinned memory, and the event comes after them.
        on_host = [tensor.to("cpu", non_blocking=True) for tensor in (reported, logprobs)]
        return SampledTokens(
            ids, on_host[0], on_host[1], torch.cuda.current_stream(self._device).record_event().synchronize
        )

    def sample(
        self, logits: torch.Tensor, temperatures: torch.Tensor, keys: torch.Tensor, is_compiled: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each row's id, and the log of the sum that makes its probabilities add up to 1.

        The logits are [row, vocabulary], the temperatures [row, 1], and the keys and both results [row].
        """
        if not is_compiled:
            return _sample(logits, temperatures, keys, self._counters)
        torch._dynamo.mark_static(logits, 1)
        ids, normalizers = self._compiled_sample(logits, temperatures, keys, self._counters)
        return ids, normalizers

    def _truncated(
        self, logits: torch.Tensor, temperatures: torch.Tensor, batch: list[GenerationRequest]
    ) -> torch.Tensor:
        """With minus infinity for what top-k and then top-p rule out."""
        ordered, order = logits.float().sort(dim=1, descending=True, stable=True)
        places = torch.arange(ordered.shape[1], device=self._device)
        is_out = places >= self._column([params.top_k or ordered.shape[1] for params in batch])
        probabilities = (ordered / temperatures).masked_fill(is_out, -torch.inf).softmax(dim=1)
        before = probabilities.cumsum(dim=1) - probabilities
        # With a top-p of 1, rounding must not cut the tail.
        is_out |= (before >= self._column([params.top_p if params.top_p < 1 else 2 for params in batch])) & (places > 0)
        return ordered.scatter(1, order, ordered.masked_fill(is_out, -torch.inf))

    def _column(self, values: list[float]) -> torch.Tensor:
        # While another thread loads new weights, torch's default dtype is theirs.
        return to_device(torch.tensor(values, dtype=torch.float32)[:, None], self._device)


def _possible(ids: list[int], logprobs: list[float]) -> tuple[tuple[int, float], ...]:
    """A grammar may allow fewer tokens than were asked for."""
    return tuple((id, logprob) for id, logprob in zip(ids, logprobs, strict=False) if logprob > -math.inf)


def _sample(
    logits: torch.Tensor, temperatures: torch.Tensor, keys: torch.Tensor, counters: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, vocabulary = logits.shape
    scaled = logits.float() / temperatures
    if padding := -vocabulary % _BLOCK:
        scaled = torch.nn.functional.pad(scaled, (0, padding), value=-torch.inf)
    blocks = scaled.view(rows, -1, _BLOCK)
    masses = blocks.logsumexp(dim=2)
    noise = _gumbel(_mixed(keys)[:, None] + counters)
    block = (masses + noise[:, :-_BLOCK]).argmax(dim=1)
    within = blocks[torch.arange(rows, device=logits.device), block]
    ids = block * _BLOCK + (within + noise[:, -_BLOCK:]).argmax(dim=1)
    return ids.clamp(max=vocabulary - 1), masses.logsumexp(dim=1)


def _gumbel(keys: torch.Tensor) -> torch.Tensor:
    """A float has its fine steps near 0, so that end is made the one at which an unlikely token wins."""
    uniform = (_shifted(_mixed(keys), 2).float() * 2.0**-62).clamp(2.0**-62, 1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mixed(bits: torch.Tensor) -> torch.Tensor:
    bits = (bits ^ _shifted(bits, 30)) * _FIRST_FACTOR
    bits = (bits ^ _shifted(bits, 27)) * _SECOND_FACTOR
    return bits ^ _shifted(bits, 31)


def _shifted(bits: torch.Tensor, count: int) -> torch.Tensor:
    """To the right, as if it had no sign."""
    return (bits >> count) & ((1 << (64 - count)) - 1)
