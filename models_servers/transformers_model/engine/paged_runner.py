"""A model over the paged cache: one forward pass for all sequences, which share the tokens that they begin with."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy
import torch
from transformers import PreTrainedModel

from models_servers.transformers_model.engine.attention import PagedAttention, PlainAttention, Tokens, attending
from models_servers.transformers_model.engine.graphs import DecodeGraphs, graph_size
from models_servers.transformers_model.engine.kv_store import SCRATCH_PAGE, KVStore
from models_servers.transformers_model.engine.page_pool import PagePool
from models_servers.transformers_model.engine.prefix_tree import Node
from models_servers.transformers_model.engine.prompt_scores import PART_TOKENS, UncachedAttention
from models_servers.transformers_model.engine.sight import Sight
from models_servers.transformers_model.engine.step import PENDING, Run, Runner, Sequence, Step
from ng_core.modeling.attention import AttentionShape
from ng_core.modeling.compiling import compiled_when_called
from ng_core.modeling.devices import to_device
from ng_core.modeling.head import Head
from ng_core.modeling.language_model import decoder_layers
from ng_core.modeling.vision.layout import Layout, Span, lay_out
from ng_core.protocol.prompt import Prompt


@dataclass
class _Held:
    """A running sequence's pages. The first are the tree's, up to `node`, and the rest its own."""

    node: Node
    pages: list[int]
    in_tree: int


@dataclass
class _Writes:
    """What the step that is being planned does to the cache."""

    # For each of its tokens.
    pages: list[int] = field(default_factory=list)
    # The place in the step of each prompt's last token, by its page.
    prompt_ends: dict[int, int] = field(default_factory=dict)
    # Rows of the table whose first pages come from the tree.
    prefixes: list[tuple[int, list[int]]] = field(default_factory=list)


class PagedRunner(Runner):
    """It starts on the plain path. `fast_paths` turns on those that give the same logits."""

    def __init__(
        self, model: PreTrainedModel, shapes: list[AttentionShape], max_rows: int, max_cache_tokens: int | None
    ) -> None:
        self._model = model
        self._head = Head(model)
        self.store = KVStore(shapes, max_rows, model.device, model.dtype)
        self.pool = PagePool(self.store, max_cache_tokens)
        self._held: dict[Sequence, _Held] = {}
        self._writes = _Writes()
        self.prefilled_tokens = 0
        self.attention: type[PagedAttention] = PlainAttention
        self.is_compiled = False
        self.graphs: DecodeGraphs | None = None
        self.sight: Sight | None = None
        self._layers = [(layer, layer.forward, compiled_when_called(layer.forward)) for layer in decoder_layers(model)]

    def compile_layers(self, is_on: bool) -> None:
        self.is_compiled = is_on
        for layer, plain, compiled in self._layers:
            layer.forward = compiled if is_on else plain

    def schedule(self, sequence: Sequence, step: Step, spare: int, is_alone: bool) -> bool:
        held = self._held.get(sequence)
        if held is None or sequence.computed < len(sequence) - 1:
            return self._schedule_prompt(sequence, step, spare, is_alone)
        if not self.pool.make_room(1, is_alone):
            return False
        [page] = self.pool.allocate(1)
        held.pages.append(page)
        self._writes.pages.append(page)
        step.add(sequence, 1)
        return True

    def run(self, step: Step, last_ids: torch.Tensor) -> torch.Tensor:
        writes = self._writes
        self._writes = _Writes()
        store = self.store
        count = len(step.ids)
        reads_picture = step.reads_picture
        replays = self.graphs is not None and count == len(step.runs) and not reads_picture
        size = self._padded_size(count, replays)
        runs = step.runs + [Run(store.scratch_row, start, 0, 1) for start in range(count, size)]
        positions = [position for run in runs for position in range(run.position, run.position + run.length)]
        rows = [run.row for run in runs for _ in range(run.length)]
        columns = [step.ids + [0] * (size - count), positions, rows, writes.pages + [SCRATCH_PAGE] * (size - count)]
        layout = self.sight.layout_of(step, positions) if self.sight and step.with_pictures else None
        if self.sight and self.sight.family.has_grid_positions:
            # In every step, because a graph has one shape of inputs.
            columns.append(layout.rotary_positions[0].tolist() if layout else positions)
        inputs = to_device(torch.from_numpy(numpy.array(columns)), store.device)
        tokens = Tokens(*inputs)
        if PENDING in step.ids:
            ids = tokens.ids[:count]
            ids.copy_(torch.where(ids == PENDING, last_ids[tokens.rows[:count]], ids))
        store.widen_table(max(positions) + 1)
        for row, pages in writes.prefixes:
            store.table[row, : len(pages)] = to_device(torch.tensor(pages, dtype=torch.int32), store.device)
        store.table[tokens.rows, tokens.positions] = tokens.pages.int()
        if layout and reads_picture:
            states = self._forward_with_pictures(tokens, runs, layout)
        elif self.graphs is not None and replays:
            states = self.graphs.run(inputs)
        else:
            states = self._prepare(inputs, runs)()
        places = to_device(torch.tensor(list(step.draws.values()), dtype=torch.int64), store.device)
        return self._head(states.index_select(0, places))

    def all_logits(self, prompt: Prompt) -> Iterable[torch.Tensor]:
        ids = prompt.ids
        padded = ids + [0] * (self._padded_size(len(ids), replays=False) - len(ids))
        unused = [0] * len(padded)
        inputs = to_device(torch.tensor([padded, list(range(len(padded))), unused, unused]), self.store.device)
        if self.sight and prompt.pictures:
            span = Span(ids, prompt.pictures, 0, 0, len(ids))
            layout = lay_out(self.sight.family, list(range(len(padded))), [span])
            with attending(UncachedAttention(self.store.shapes, layout.lookahead)):
                states = self.sight.hidden_states(inputs[0], layout)
        else:
            states = self._forward(Tokens(*inputs), UncachedAttention(self.store.shapes))
        return map(self._head, states[: len(ids)].split(PART_TOKENS))

    def release(self, sequence: Sequence) -> None:
        """Its tokens go into the tree, where a later turn finds them, or it does when it runs again."""
        if (held := self._held.pop(sequence, None)) is None:
            return
        tree = self.pool.tree
        ids = sequence.keys[: len(held.pages)]
        node, known = tree.take(ids)
        self.pool.free(held.pages[held.in_tree : len(known)] + held.pages[len(ids) :])
        if len(known) < len(ids):
            node = tree.extend(node, ids[len(known) :], held.pages[len(known) : len(ids)])
        tree.let_go(held.node)
        tree.let_go(node)

    def clear(self, *, free: bool) -> None:
        self._held.clear()
        self._writes = _Writes()
        self.pool.clear(free=free)
        if self.sight:
            self.sight.forget()

    def idle(self) -> None:
        if self.pool.is_over_limit:
            self.clear(free=True)

    def gauges(self) -> dict[str, float]:
        graphs = {"cuda_graphs": len(self.graphs.sizes)} if self.graphs else {}
        return {"cache_capacity_tokens": self.store.capacity, "prefilled_tokens": self.prefilled_tokens, **graphs}

    def prepare_decoding(self, inputs: torch.Tensor) -> Callable[[], torch.Tensor]:
        """For a graph. The kernel reads rows and positions from `inputs`, so those of these runs do not count."""
        return self._prepare(inputs, [Run(0, start, 0, 1) for start in range(inputs.shape[1])])

    def _padded_size(self, tokens: int, replays: bool) -> int:
        if replays:
            size = graph_size(tokens)
        elif self.attention is PlainAttention:
            size = tokens
        else:
            # Triton would make a kernel for each alignment.
            size = math.ceil(tokens / 8) * 8
        # The compiler would make a graph of its own for one token.
        return max(size, 2) if self.is_compiled else size

    def _schedule_prompt(self, sequence: Sequence, step: Step, spare: int, is_alone: bool) -> bool:
        """A chunk goes into the tree at once, so the other samples of a group find it in this very step."""
        tree = self.pool.tree
        ids = sequence.keys
        writes = self._writes
        node, pages = tree.take(ids)
        missing = len(ids) - len(pages)
        if not self.pool.make_room(missing + spare, is_alone):
            tree.let_go(node)
            return False
        if earlier := self._held.get(sequence):
            tree.let_go(earlier.node)
        if pages and (not earlier or len(pages) > len(earlier.pages)):
            writes.prefixes.append((sequence.row, pages.copy()))
        sequence.computed = len(pages)
        if not missing and pages[-1] in writes.prompt_ends:
            step.draws[sequence] = writes.prompt_ends[pages[-1]]
            count = 0
        elif not missing:
            # The cache has no logits, so the last token goes through the model again.
            sequence.computed -= 1
            count = 1
        else:
            count = min(missing, max(step.budget, 1))
            if self.sight:
                count = self.sight.chunk_length(sequence, count)
            new = self.pool.allocate(count)
            node = tree.extend(node, ids[len(pages) : len(pages) + count], new)
            pages += new
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._held[sequence] = _Held(node, pages, len(pages))
        if count:
            writes.pages += pages[-count:]
            step.add(sequence, count)
            step.budget -= count
            self.prefilled_tokens += count
            writes.prompt_ends[pages[-1]] = len(step.ids) - 1
        return True

    def _prepare(self, inputs: torch.Tensor, runs: list[Run]) -> Callable[[], torch.Tensor]:
        tokens = Tokens(*inputs)
        return partial(self._forward, tokens, self.attention(self.store, tokens, runs))

    def _forward_with_pictures(self, tokens: Tokens, runs: list[Run], layout: Layout) -> torch.Tensor:
        assert self.sight
        kind = self.attention
        if layout.lookahead is not None:
            kind = PlainAttention
            tokens = tokens._replace(lookahead=to_device(torch.from_numpy(layout.lookahead), self.store.device))
        with attending(kind(self.store, tokens, runs)):
            return self.sight.hidden_states(tokens.ids, layout)

    def _forward(self, tokens: Tokens, attention: PagedAttention) -> torch.Tensor:
        """[token, hidden]."""
        positions = tokens.positions if tokens.rotary_positions is None else tokens.rotary_positions
        with attending(attention):
            output = self._model.base_model(input_ids=tokens.ids[None], position_ids=positions[None], use_cache=False)
        states: torch.Tensor = output.last_hidden_state[0]
        return states
