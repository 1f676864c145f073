"""Attention over a pack's prefix tree: by FlexAttention in one call, or a run of branches at a time in plain torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import transformers
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ng_core.modeling.attention import AttentionShape, SurveyedAttention, attend, in_window
from ng_core.modeling.compiling import compiled_when_called
from ng_core.modeling.devices import to_device
from ng_core.protocol.arrays import Array
from trainer_server.backends.common.packing import Pack

ATTENTION = "rollmesh_tree"
# FlexAttention's own.
_BLOCK = 128
# Short branches attend together under one mask, whose waste grows with the square of this. Long ones are cut.
_SHORT_RUN = 256
_LONG_RUN = 4096
_compiled_flex_attention = compiled_when_called(flex_attention)


class Tree(Protocol):
    """A pack on the device, as the layers take it. Both tensors are [1, token]."""

    ids: torch.Tensor
    positions: torch.Tensor

    def __init__(self, pack: Pack, windows: set[int], device: torch.device) -> None: ...

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, shape: AttentionShape
    ) -> torch.Tensor:
        """All are [1, head, token, channel]."""


@dataclass(frozen=True)
class _Run:
    length: int
    # The places that any of its tokens sees, and [token, place], which of them each does.
    columns: torch.Tensor
    visible: torch.Tensor


class PlainTree(Tree):
    """For the CPU, where FlexAttention has no backward pass, and as what that is compared with."""

    def __init__(self, pack: Pack, windows: set[int], device: torch.device, lookahead: "Array | None" = None) -> None:
        """`lookahead` says how many of the tokens after it each one sees, as within Gemma 3's pictures."""
        positions = torch.tensor(pack.positions)
        ends = torch.tensor(pack.ends)
        self.ids = to_device(torch.tensor([pack.ids]), device)
        self.positions = to_device(positions[None], device)
        self._runs: dict[int, list[_Run]] = {window: [] for window in windows}
        for start, end in _spans(pack):
            rows = torch.arange(start, end)[:, None]
            last_seen = rows if lookahead is None else rows + torch.from_numpy(lookahead[start:end, None])
            # Depth first, a later token has no ancestor before the run that the first one lacks.
            candidates = (ends[: int(last_seen.max()) + 1] > start).nonzero()[:, 0]
            follows = (candidates <= last_seen) & (rows < ends[candidates])
            for window, runs in self._runs.items():
                visible = follows & in_window(positions[rows], positions[candidates], window)
                seen = visible.any(dim=0)
                runs.append(_Run(end - start, to_device(candidates[seen], device), to_device(visible[:, seen], device)))

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, shape: AttentionShape
    ) -> torch.Tensor:
        runs = self._runs[shape.window]
        # One gather for all runs, because the backward pass of each would fill a tensor as long as the pack.
        columns = torch.cat([run.columns for run in runs])
        widths = [len(run.columns) for run in runs]
        keys = key.index_select(2, columns).split(widths, dim=2)
        values = value.index_select(2, columns).split(widths, dim=2)
        queries = query.split([run.length for run in runs], dim=2)
        parts = zip(queries, keys, values, runs, strict=True)
        return torch.cat([attend(q, k, v, run.visible, shape.scale, shape.softcap) for q, k, v, run in parts], dim=2)


def _spans(pack: Pack) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for start, end in zip(pack.branch_starts, [*pack.branch_starts[1:], len(pack.ids)], strict=True):
        if spans and end - spans[-1][0] <= _SHORT_RUN:
            spans[-1] = (spans[-1][0], end)
        else:
            spans += [(at, min(at + _LONG_RUN, end)) for at in range(start, end, _LONG_RUN)]
    return spans


class FlexTree(Tree):
    """The row is padded to whole blocks, and to two at least, so that one compiled kernel serves every pack."""

    def __init__(self, pack: Pack, windows: set[int], device: torch.device) -> None:
        length = max(2, math.ceil(len(pack.ids) / _BLOCK)) * _BLOCK
        padding = [0] * (length - len(pack.ids))
        positions = torch.tensor(pack.positions + padding, dtype=torch.int32)
        # A padding token sees only itself.
        ends = torch.tensor([*pack.ends, *range(len(pack.ids) + 1, length + 1)], dtype=torch.int32)
        self.ids = to_device(torch.tensor([pack.ids + padding]), device)
        self.positions = to_device(positions[None].long(), device)
        self.masks = {window: _block_mask(positions, ends, window, device) for window in windows}

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, shape: AttentionShape
    ) -> torch.Tensor:
        def capped(score: torch.Tensor, batch: object, head: object, query: object, key: object) -> torch.Tensor:
            return shape.softcap * torch.tanh(score / shape.softcap)

        # Uncompiled, it would hold every score at once.
        kernel: Callable[..., torch.Tensor] = _compiled_flex_attention
        if torch.compiler.is_compiling():
            kernel = flex_attention
        score_mod = capped if shape.softcap else None
        return kernel(query, key, value, score_mod, self.masks[shape.window], scale=shape.scale, enable_gqa=True)


def _block_mask(positions: torch.Tensor, ends: torch.Tensor, window: int, device: torch.device) -> BlockMask:
    """From each block's extremes, because `create_block_mask` looks at every pair of tokens."""
    numbers = torch.arange(len(ends) // _BLOCK)
    rows = numbers[:, None]
    columns = numbers[None, :]
    first_end, last_end = ends.view(-1, _BLOCK).aminmax(dim=1)
    lowest, highest = positions.view(-1, _BLOCK).aminmax(dim=1)
    some = (columns <= rows) & (last_end > rows * _BLOCK) & in_window(lowest[:, None], highest, window)
    every = (columns < rows) & (first_end >= (rows + 1) * _BLOCK) & in_window(highest[:, None], lowest, window)
    # For each key, the first position that no longer sees it. So one function serves with and without a window.
    horizons = to_device(positions + (window or 2**30), device)
    positions = to_device(positions, device)
    ends = to_device(ends, device)

    def follows(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query < ends[key]) & (positions[query] < horizons[key])

    def listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """How many blocks of keys each block of queries has, and their numbers before the others."""
        order = blocks.int().argsort(dim=1, descending=True, stable=True)
        return to_device(blocks.sum(dim=1).int()[None, None], device), to_device(order.int()[None, None], device)

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), BLOCK_SIZE=_BLOCK, mask_mod=follows)


def _attention(
    module: SurveyedAttention,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: None,
    *,
    tree: Tree,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    # Under autocast, rotary embeddings and norms hand back float32.
    output = tree.attend(query.to(value.dtype), key.to(value.dtype), value, module.attention_shape)
    return output.transpose(1, 2), None


transformers.AttentionInterface.register(ATTENTION, _attention)
