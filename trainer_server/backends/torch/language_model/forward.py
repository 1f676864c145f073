"""A model's log-probs for the tokens of a pack, with logits only where there is loss, a chunk at a time."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from ng_core.modeling.language_model import require_plain_attention, require_plain_options, require_same_logits
from trainer_server.backends.torch.language_model.packing import Branch, Pack, packs
from trainer_server.data.batching import Sample

logger = logging.getLogger(__name__)
Tensor = Any
_ATTENTION = "rollmesh_tree"
# Short branches attend together under one mask. The waste grows with the square of this.
_BLOCK_TOKENS = 256
_CHUNK_ROWS = 512


class Targets:
    """A pack's tokens with loss, as tensors in the order of their rows of logits. Tokens may share a row."""

    def __init__(self, pack: Pack, device: Any, counts: bool = True) -> None:
        self.pack, self.counts = pack, counts
        columns = [
            (sample.ids[position], *values, sample.weight * counts)
            for sample in pack.samples
            for position, *values in zip(
                sample.positions, sample.temperatures, sample.logprobs, sample.advantages, strict=True
            )
        ]
        table = torch.tensor(columns, dtype=torch.float64)
        keys = torch.stack([torch.tensor(pack.predictors, dtype=torch.float64), table[:, 1]], dim=1)
        distinct, rows = keys.unique(dim=0, return_inverse=True)
        rows, order = rows.sort(stable=True)
        self.rows, self.ids = rows.to(device), table[order, 0].long().to(device)
        self.sampler, self.advantages, self.weights = table[order, 2:].float().to(device).unbind(1)
        self.places, self.temperatures = distinct[:, 0].long().to(device), distinct[:, 1:].float().to(device)
        # Where each chunk's tokens start.
        self.bounds = torch.searchsorted(rows, torch.arange(0, len(distinct) + _CHUNK_ROWS, _CHUNK_ROWS)).tolist()


class Forward(torch.nn.Module):  # type: ignore[misc]
    """Models that pass a comparison with their own plain pass get prefix trees; others, one sequence at a time."""

    def __init__(self, model: Any, dtype: Any) -> None:
        super().__init__()
        self._model, self._dtype, self.takes_trees = model, dtype, True
        original = model.config._attn_implementation
        transformers.AttentionInterface.register(_ATTENTION, _tree_attention)
        first, second = [3, 4, 5, 6, 7], [3, 4, 8, 9, 10, 11]
        with torch.no_grad():
            expected = model(input_ids=torch.tensor([second[:-1]], device=model.device)).logits[0, -1]
            try:
                require_plain_attention(model)
                model.set_attn_implementation(_ATTENTION)
                [pack] = packs([Sample(0, ids, [len(ids) - 1], [0], [1], [0]) for ids in (first, second)], 100)
                require_same_logits(self._logits(self(Targets(pack, model.device)))[-1], expected, dtype)
            except Exception as error:
                logger.warning("this model is trained one sequence at a time, which is slower: %s", error)
                model.set_attn_implementation(original)
                self.takes_trees = False

    def forward(self, targets: Targets) -> Tensor:
        """What `chunks` needs for each row of logits."""
        device, pack = self._model.device, targets.pack
        inputs = {"input_ids": torch.tensor([pack.ids], device=device), "use_cache": False}
        with self._precision():
            if self.takes_trees:
                tree = {"position_ids": torch.tensor([pack.positions], device=device), "blocks": _blocks(pack, device)}
                states = self._model.base_model(**inputs, **tree).last_hidden_state[0, targets.places]
            else:
                states = self._model(**inputs, logits_to_keep=targets.places).logits[0]
        # Even with LoRA on the head alone, because FSDP2 sums the head's gradients during the pass back from here.
        return states.requires_grad_(torch.is_grad_enabled())

    def chunks(self, states: Tensor, targets: Targets, entropy_grad: bool) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some of the targets, with their log-probs and entropies."""
        for number, first in enumerate(range(0, len(states), _CHUNK_ROWS)):
            rows, tokens = slice(first, first + _CHUNK_ROWS), slice(*targets.bounds[number : number + 2])
            logprobs = (self._logits(states[rows]).float() / targets.temperatures[rows]).log_softmax(dim=1)
            spread = logprobs if entropy_grad else logprobs.detach()
            entropy, at = -(spread.exp() * spread).sum(dim=1), targets.rows[tokens] - first
            yield tokens, logprobs[at, targets.ids[tokens]], entropy[at]

    def logprobs(self, targets: Targets) -> Tensor:
        with torch.no_grad():
            logprobs = torch.cat([values for _, values, _ in self.chunks(self(targets), targets, False)])
        if hasattr(self, "reshard"):  # Under FSDP2, which otherwise leaves this to the backward pass.
            self.reshard()
        return logprobs

    def _logits(self, states: Tensor) -> Tensor:
        with self._precision():
            return self._model.get_output_embeddings()(states) if self.takes_trees else states

    def _precision(self) -> Any:
        return torch.autocast(self._model.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16)


def _blocks(pack: Pack, device: Any) -> list[tuple[int, Tensor, Any]]:
    """Runs of the row: each one's length, the places that it may look at, and its mask."""
    runs: list[list[Branch]] = []
    for branch in pack.branches:
        if runs and branch.end - runs[-1][0].start <= _BLOCK_TOKENS:
            runs[-1].append(branch)
        else:
            runs.append([branch])
    blocks = []
    for run in runs:
        # Depth first, a later branch has no ancestor before the run that the first one lacks.
        rows = torch.arange(run[0].start, run[-1].end)
        columns = torch.cat([torch.tensor(run[0].ancestors, dtype=torch.long), rows])
        if len(run) == 1:
            mask = causal_lower_right(len(rows), len(columns))
        else:
            seen = [
                torch.isin(columns, torch.tensor(b.ancestors, dtype=torch.long)) | (columns >= b.start) for b in run
            ]
            lengths = torch.tensor([branch.end - branch.start for branch in run])
            mask = (torch.stack(seen).repeat_interleave(lengths, dim=0) & (columns <= rows[:, None])).to(device)
        blocks.append((len(rows), columns.to(device), mask))
    return blocks


def _tree_attention(module: Any, query: Any, key: Any, value: Any, mask: Any, *, blocks: Any, **options: Any) -> Any:
    require_plain_options(options)
    outputs, repeats = [], query.shape[1] // key.shape[1]
    queries = query.to(value.dtype).split([length for length, _, _ in blocks], dim=2)
    for part, (_, columns, visible) in zip(queries, blocks, strict=True):
        keys, values = (t.index_select(2, columns).to(value.dtype).repeat_interleave(repeats, 1) for t in (key, value))
        outputs.append(scaled_dot_product_attention(part, keys, values, visible, scale=options.get("scaling")))
    return torch.cat(outputs, dim=2).transpose(1, 2), None
