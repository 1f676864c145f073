"""The log-probs of a prompt's own tokens. They come from a pass of their own, since the cache holds no logits."""

from collections.abc import Iterable

import torch

from models_servers.tokens.engine import GenerationRequest, Token
from models_servers.transformers_model.engine.attention import PagedAttention
from ng_core.modeling.attention import AttentionShape, attend, in_window
from ng_core.protocol.arrays import Array

# Of the queries that attend together, and of the rows of logits that are held at once.
PART_TOKENS = 256


class UncachedAttention(PagedAttention):
    """For one whole sequence."""

    def __init__(self, shapes: list[AttentionShape], lookahead: "Array | None" = None) -> None:
        """`lookahead` says how many of the tokens after it each one sees."""
        self._lookahead = lookahead
        self._shapes = shapes

    def __call__(self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        shape = self._shapes[layer]
        positions = torch.arange(len(query), device=query.device)
        queries, keys, values = (part.transpose(0, 1)[None] for part in (query, key, value))
        last_seen = positions
        reach = 0
        if self._lookahead is not None:
            last_seen = positions + torch.from_numpy(self._lookahead).to(query.device)
            reach = int(self._lookahead.max())
        outputs = []
        for start in range(0, len(query), PART_TOKENS):
            end = start + PART_TOKENS
            own = positions[start:end, None]
            others = positions[: end + reach]
            visible = (others <= last_seen[start:end, None]) & in_window(own, others, shape.window)
            seen = (keys[:, :, : end + reach], values[:, :, : end + reach])
            outputs.append(attend(queries[:, :, start:end], *seen, visible, shape.scale, shape.softcap))
        return torch.cat(outputs, dim=2)[0].transpose(0, 1).contiguous()


def prompt_tokens(request: GenerationRequest, logits: Iterable[torch.Tensor], version: int) -> list[Token]:
    """All but the first. The logits are [token, vocabulary], in parts."""
    tokens: list[Token] = []
    for part in logits:
        ids = request.prompt.ids[1 + len(tokens) :][: len(part)]
        logprobs = part[: len(ids)].float().log_softmax(dim=1)
        own = logprobs[torch.arange(len(ids)), torch.tensor(ids, dtype=torch.int64)].tolist()
        top = logprobs.topk(min(request.top_logprobs, logprobs.shape[1]), dim=1)
        for id, logprob, top_ids, top_logprobs in zip(ids, own, top.indices.tolist(), top.values.tolist(), strict=True):
            tokens.append(Token(id, logprob, version, tuple(zip(top_ids, top_logprobs, strict=True))))
    return tokens
