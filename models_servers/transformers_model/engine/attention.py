"""Attention over the paged cache, behind transformers' unchanged layers. This file has the plain path."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import transformers

from models_servers.transformers_model.engine.kv_store import KVStore
from models_servers.transformers_model.engine.step import Run
from ng_core.modeling.attention import attend, in_window
from ng_core.modeling.devices import to_device

ATTENTION = "rollmesh_paged"
# The most tokens whose keys are gathered at once. A CPU's should stay in its cache.
_GATHERED_ON_CPU = 2048
_GATHERED_ON_GPU = 65536


class Tokens(NamedTuple):
    """A step's tokens on the device. Each tensor has an entry for each."""

    ids: torch.Tensor
    positions: torch.Tensor
    rows: torch.Tensor
    # Where its keys and values go.
    pages: torch.Tensor
    # Where they are not `positions`, as after a picture in Qwen's models.
    rotary_positions: torch.Tensor | None = None
    # How many of the tokens after it each one sees, as in Gemma 3's pictures. Only the plain path knows of that.
    lookahead: torch.Tensor | None = None


class PagedAttention(Protocol):
    """For one step. All keys and values of a layer are written before any is read, so runs can share new tokens."""

    def __init__(self, store: KVStore, tokens: Tokens, runs: list[Run]) -> None: ...

    def __call__(self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """All are [token, head, channel]."""


@dataclass(frozen=True)
class _Group:
    """Runs of one length that attend together."""

    runs: int
    length: int
    # Of its tokens in the step, and of the keys that they see, run after run.
    places: torch.Tensor
    pages: torch.Tensor
    # [run, 1, token, key]
    visible: torch.Tensor


class PlainAttention(PagedAttention):
    """It copies the pages that it needs into a row, and so works on any device."""

    def __init__(self, store: KVStore, tokens: Tokens, runs: list[Run]) -> None:
        self._store = store
        self._pages = tokens.pages
        self._lookahead = tokens.lookahead
        windows = {shape.window for shape in store.shapes}
        self._groups = {window: [self._group(part, window) for part in self._parts(runs, window)] for window in windows}

    def __call__(self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        shape = self._store.shapes[layer]
        keys = self._store.keys[layer]
        values = self._store.values[layer]
        keys.index_copy_(0, self._pages, key)
        values.index_copy_(0, self._pages, value)
        output = query.new_empty(query.shape[0], shape.heads, shape.value_channels)
        for group in self._groups[shape.window]:
            seen_keys = keys.index_select(0, group.pages).view(group.runs, -1, *keys.shape[1:]).transpose(1, 2)
            seen_values = values.index_select(0, group.pages).view(group.runs, -1, *values.shape[1:]).transpose(1, 2)
            queries = query.index_select(0, group.places)
            if group.length == 1:
                # The query heads that share a key head go in as its queries, so that the keys are read once.
                queries = queries.view(group.runs, shape.kv_heads, -1, shape.key_channels)
            else:
                queries = queries.view(group.runs, group.length, shape.heads, -1).transpose(1, 2)
            found = attend(queries, seen_keys, seen_values, group.visible, shape.scale, shape.softcap)
            found = found if group.length == 1 else found.transpose(1, 2)
            output.index_copy_(0, group.places, found.reshape(-1, shape.heads, shape.value_channels))
        return output

    def _parts(self, runs: list[Run], window: int) -> Iterator[list[Run]]:
        """Those of about the same width go together, since each is padded to the widest."""
        limit = _GATHERED_ON_GPU if self._store.device.type == "cuda" else _GATHERED_ON_CPU
        part: list[Run] = []
        for run in sorted(runs, key=lambda run: (run.length, run.position)):
            if part and (run.length != part[0].length or (len(part) + 1) * _width(run, window) > limit):
                yield part
                part = []
            part.append(run)
        yield part

    def _group(self, runs: list[Run], window: int) -> _Group:
        rows, starts, firsts, _ = to_device(torch.tensor(runs), self._store.device).T[:, :, None]
        offsets = torch.arange(runs[0].length, device=rows.device)
        positions = (firsts + offsets)[:, :, None]
        earliest = (firsts - window + 1).clamp(min=0) if window else torch.zeros_like(firsts)
        seen = earliest + torch.arange(_width(runs[-1], window), device=rows.device)
        last_seen = positions if self._lookahead is None else positions + self._lookahead[starts + offsets][:, :, None]
        visible = (seen[:, None] <= last_seen) & in_window(positions, seen[:, None], window)
        # Padding repeats the run's last page. Another's could hold a NaN, which no mask keeps out.
        pages = self._store.table[rows, seen.minimum(positions[:, -1])]
        return _Group(len(runs), runs[0].length, (starts + offsets).flatten(), pages.flatten(), visible[:, None])


def _width(run: Run, window: int) -> int:
    """How many keys any of its tokens sees."""
    return min(run.position, window - 1 if window else run.position) + run.length


@dataclass
class _Pass:
    attention: PagedAttention
    layer: int = 0


# Layers are told neither the step nor their own number, so that one compiled graph serves all of both.
_current: ContextVar[_Pass] = ContextVar("pass")


@contextmanager
def attending(attention: PagedAttention) -> Iterator[None]:
    """Around one forward pass."""
    token = _current.set(_Pass(attention))
    try:
        yield
    finally:
        _current.reset(token)


def _attend_in_next_layer(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    current = _current.get()
    current.layer += 1
    return current.attention(current.layer - 1, query.contiguous(), key.contiguous(), value.contiguous())


_opaque_attention = torch.library.custom_op("rollmesh::paged_attention", _attend_in_next_layer, mutates_args=())
_opaque_attention.register_fake(lambda query, key, value: query.new_empty(*query.shape[:2], value.shape[2]))


def _attention(
    module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: None, **_: Any
) -> tuple[torch.Tensor, None]:
    function = _opaque_attention if torch.compiler.is_compiling() else _attend_in_next_layer
    by_token = (part[0].transpose(0, 1).to(value.dtype).contiguous() for part in (query, key, value))
    return function(*by_token)[None], None


transformers.AttentionInterface.register(ATTENTION, _attention)
