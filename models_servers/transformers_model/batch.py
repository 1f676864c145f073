"""The rows that are being decoded, and their attention caches. Rows join and leave at any step."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from ng_core.modeling.language_model import require_plain_attention, require_plain_options, require_same_logits

logger = logging.getLogger(__name__)
_ATTENTION = "rollmesh"
_REMEMBERED_PROMPTS, _REMEMBERED_TOKENS = 32, 16384
# Short prompts are prefilled together up to this, because a pass over few tokens mostly waits for the weights.
_PACKED_PROMPTS, _PACKED_TOKENS = 16, 1024
_LENGTH_STEP = 128


class SeparateRows:
    """Works for any architecture, slowly: each row has transformers' own cache and its own forward pass."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._caches: list[Any] = []
        self.prefills = 0

    def add(self, ids: list[int], upcoming: Iterable[list[int]] = ()) -> Any:
        """Add a row at the end, and return its next logits. `upcoming` are the prompts that will follow it."""
        self.prefills += 1
        output = self._model(input_ids=torch.tensor([ids], device=self._model.device), use_cache=True)
        self._caches.append(output.cache)
        return output.logits[0, -1]

    def remove(self, row: int) -> None:
        """The last row takes its place."""
        self._caches[row] = self._caches[-1]
        self._caches.pop()

    def step(self, tokens: list[int]) -> Any:
        """Give each row one token, and return their next logits."""
        ids = torch.tensor(tokens, device=self._model.device)
        outputs = (
            self._model(input_ids=id[None, None], cache=cache) for id, cache in zip(ids, self._caches, strict=True)
        )
        return torch.stack([output.logits[0, -1] for output in outputs])

    def clear(self) -> None:
        self._caches.clear()


@dataclass
class _Pass:
    """What our attention needs in one forward pass. A prefill has no cache, and collects keys and values."""

    # Of the prompts that stand one after the other in a prefill.
    lengths: list[int] = field(default_factory=list)
    cache: Any = None
    rows: Any = None
    positions: Any = None
    mask: Any = None
    collected: list[Any] = field(default_factory=list)


def _attention(module: Any, query: Any, key: Any, value: Any, mask: Any, *, rollmesh: _Pass, **options: Any) -> Any:
    require_plain_options(options)
    scale = options.get("scaling")
    if rollmesh.cache is None:
        rollmesh.collected.append(torch.stack([key[0], value[0]]))
        prompts = zip(*(part.split(rollmesh.lengths, dim=2) for part in (query, key, value)), strict=True)
        outputs = [
            scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True) for q, k, v in prompts
        ]
        return torch.cat(outputs, dim=2).transpose(1, 2), None
    keys, values = rollmesh.cache[module.layer_idx]
    keys[rollmesh.rows, :, rollmesh.positions] = key[:, :, 0]
    values[rollmesh.rows, :, rollmesh.positions] = value[:, :, 0]
    # The query heads that share a key head go in as its queries, so the cache is read once and never copied.
    grouped = query.reshape(query.shape[0], key.shape[1], -1, query.shape[-1])
    output = scaled_dot_product_attention(grouped, keys, values, attn_mask=rollmesh.mask, scale=scale)
    return output.reshape(query.shape[0], 1, query.shape[1], -1), None


class SharedCache:
    """One forward pass for all rows, on one static cache: [layer, key or value, row, head, position, channel].

    With `graphs`, shapes are rounded up to a few sizes, and on a GPU each size is captured as a CUDA graph.
    """

    def __init__(self, model: Any, *, graphs: bool) -> None:
        self._model, self._device, self._graphs = model, model.device, graphs
        self._cache: Any = None
        self._lengths: list[int] = []
        self._prefilled: dict[tuple[int, ...], tuple[Any, Any]] = {}
        self._captured: dict[tuple[int, int], Callable[[Any], Any]] = {}
        self._pool = torch.cuda.graph_pool_handle() if graphs and self._device.type == "cuda" else None
        self.prefills = 0

    def add(self, ids: list[int], upcoming: Iterable[list[int]] = ()) -> Any:
        # The samples of a group arrive as separate requests, so the latest prompts are remembered.
        if tuple(ids) not in self._prefilled:
            self._prefill(self._pack(ids, upcoming))
        states, logits = self._prefilled[tuple(ids)]
        row = len(self._lengths)
        self._reserve(row + 1, max([len(ids), *self._lengths]), states)
        self._cache[:, :, row, :, : len(ids)] = states
        self._lengths.append(len(ids))
        return logits

    def remove(self, row: int) -> None:
        length = self._lengths.pop()
        if row < len(self._lengths):
            self._cache[:, :, row, :, :length] = self._cache[:, :, len(self._lengths), :, :length]
            self._lengths[row] = length

    def step(self, tokens: list[int]) -> Any:
        rows, length = len(tokens), max(self._lengths) + 1
        self._reserve(rows, length, self._cache[:, :, 0])
        if self._graphs:
            rows, length = _rounded(rows, length)
        # A padding row writes to its own first position, which a row that joins overwrites.
        padding = [0] * (rows - len(tokens))
        inputs = torch.tensor([tokens + padding, self._lengths + padding], device=self._device)
        logits = self._replay(inputs, length) if self._pool else self._decode(inputs, length)
        self._lengths = [length + 1 for length in self._lengths]
        return logits[: len(tokens)]

    def clear(self) -> None:
        self._lengths.clear()
        self._prefilled.clear()
        if self._cache is not None:
            self._cache.zero_()  # A masked NaN would still spoil a row.

    def _pack(self, first: list[int], upcoming: Iterable[list[int]]) -> list[tuple[int, ...]]:
        prompts = [tuple(first)]
        for ids in upcoming:
            if len(prompts) == _PACKED_PROMPTS or sum(map(len, prompts)) + len(ids) > _PACKED_TOKENS:
                break
            if (prompt := tuple(ids)) not in prompts and prompt not in self._prefilled:
                prompts.append(prompt)
        return prompts

    def _prefill(self, prompts: list[tuple[int, ...]]) -> None:
        self.prefills += len(prompts)
        work = _Pass([len(prompt) for prompt in prompts])
        pairs = [(id, position) for prompt in prompts for position, id in enumerate(prompt)]
        ids, positions = torch.tensor(pairs, device=self._device).T[:, None]
        ends = torch.tensor(list(accumulate(work.lengths)), device=self._device) - 1
        output = self._model(input_ids=ids, position_ids=positions, use_cache=False, logits_to_keep=ends, rollmesh=work)
        while (
            len(self._prefilled) + len(prompts) > _REMEMBERED_PROMPTS
            or sum(map(len, self._prefilled)) > _REMEMBERED_TOKENS
        ):
            del self._prefilled[next(iter(self._prefilled))]
        states = torch.stack(work.collected).split(work.lengths, dim=3)
        self._prefilled |= zip(prompts, zip(states, output.logits[0], strict=True), strict=True)

    def _reserve(self, rows: int, length: int, like: Any) -> None:
        old = self._cache
        if old is None or rows > old.shape[2] or length > old.shape[4]:
            rows, length = _rounded(rows, length)
            layers, _, heads, _, channels = like.shape
            self._cache = like.new_zeros(layers, 2, rows, heads, length, channels)
            self._captured.clear()
            self._pool = self._pool and torch.cuda.graph_pool_handle()
            if used := len(self._lengths):
                kept = max(self._lengths)
                self._cache[:, :, :used, :, :kept] = old[:, :, :used, :, :kept]

    def _decode(self, inputs: Any, length: int) -> Any:
        ids, positions = inputs
        mask = torch.arange(length, device=self._device) <= positions[:, None, None, None]
        cache = self._cache[:, :, : len(ids), :, :length]
        work = _Pass([], cache, torch.arange(len(ids), device=self._device), positions, mask)
        output = self._model(input_ids=ids[:, None], position_ids=positions[:, None], use_cache=False, rollmesh=work)
        return output.logits[:, -1]

    def _replay(self, inputs: Any, length: int) -> Any:
        shape = (inputs.shape[1], length)
        if shape not in self._captured:
            static, graph = inputs.clone(), torch.cuda.CUDAGraph()
            # A first pass picks kernels and allocates. Repeating it writes the same keys and values again.
            self._decode(static, length)
            with (
                torch.cuda.device(self._device),
                torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"),
            ):
                output = self._decode(static, length)

            def replay(inputs: Any) -> Any:
                static.copy_(inputs)
                graph.replay()
                return output.clone()

            self._captured[shape] = replay
        return self._captured[shape](inputs)


def _rounded(rows: int, length: int) -> tuple[int, int]:
    step = max(_LENGTH_STEP, 2 ** (length.bit_length() - 2))
    return 2 ** (rows - 1).bit_length(), -(-length // step) * step


def fastest_batch(model: Any) -> SharedCache | SeparateRows:
    """The first way to decode that gives this model's own logits on a few tokens."""
    original, ids = model.config._attn_implementation, [3, 4, 5, 6, 7]
    expected = model(input_ids=torch.tensor([ids], device=model.device)).logits[0, -1]
    transformers.AttentionInterface.register(_ATTENTION, _attention)
    for graphs in (True, False) if model.device.type == "cuda" else (False,):
        try:
            require_plain_attention(model)
            model.set_attn_implementation(_ATTENTION)
            batch = SharedCache(model, graphs=graphs)
            batch.add(ids[1:], [ids[:3]])
            batch.remove(0)
            batch.add(ids[:3])
            require_same_logits([batch.step([id]) for id in ids[3:]][-1][0], expected, model.dtype)
            batch.clear()
            batch.prefills = 0
            return batch
        except Exception as error:
            lacks = "CUDA graphs" if graphs else "batching, so requests are decoded one by one"
            logger.warning("this model can't use %s: %s", lacks, error)
    model.set_attn_implementation(original)
    return SeparateRows(model)
