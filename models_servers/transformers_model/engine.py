"""Token ids in, token ids out. Requests that wait together run as one batch, each with its own settings."""

import asyncio
import contextlib
import logging
import queue
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any

import torch

from ng_core.errors import MeshError

logger = logging.getLogger(__name__)
# Requests of one collection arrive a moment apart, and a batch that has started takes no more.
_GATHER_SECONDS = 0.05
# Bounds the memory of a prefill, in which every prompt is padded to the longest.
_MAX_PREFILL_TOKENS = 16384


@dataclass
class _Request:
    prompt: list[int]
    limit: int
    temperature: float
    top_p: float
    random: random.Random
    sampled: list[int] = field(default_factory=list)
    result: Future[list[int]] = field(default_factory=Future)

    def finish(self, error: MeshError | None = None) -> None:
        with contextlib.suppress(InvalidStateError):  # Its caller has hung up.
            self.result.set_exception(error) if error else self.result.set_result(self.sampled)


class Engine:
    def __init__(self, model: Any, end_tokens: set[int], max_batch_size: int, timeout: float) -> None:
        self._model, self._max_batch_size, self._timeout = model, max_batch_size, timeout
        self.end_tokens = end_tokens
        self.largest_batch = 0
        self._waiting: queue.SimpleQueue[_Request] = queue.SimpleQueue()

    def start(self) -> None:
        threading.Thread(target=self._serve, name="engine", daemon=True).start()

    async def generate(self, prompt: list[int], limit: int, temperature: float, top_p: float, seed: int) -> list[int]:
        """The sampled ids, with the end token if there was one. Cancelling this drops the request from its batch."""
        request = _Request(prompt, limit, temperature, top_p, random.Random(seed))
        self._waiting.put(request)
        return await asyncio.wrap_future(request.result)

    def _serve(self) -> None:
        for batch in self._batches():
            self.largest_batch = max(self.largest_batch, len(batch))
            try:
                self._decode(batch)
            except Exception as error:
                logger.exception("a batch of %d failed", len(batch))
                for request in batch:
                    request.finish(MeshError("engine_error", f"{type(error).__name__}: {error}", retryable=True))

    def _batches(self) -> Iterator[list[_Request]]:
        batch: list[_Request] = []
        while True:
            try:
                request = self._waiting.get(timeout=_GATHER_SECONDS if batch else None)
            except queue.Empty:
                yield batch
                batch = []
                continue
            if request.result.cancelled():
                continue
            if batch and (len(batch) + 1) * max(len(r.prompt) for r in (*batch, request)) > _MAX_PREFILL_TOKENS:
                yield batch
                batch = []
            batch.append(request)
            if len(batch) == self._max_batch_size:
                yield batch
                batch = []

    def _decode(self, batch: list[_Request]) -> None:
        device, deadline = self._model.device, time.monotonic() + self._timeout
        width = max(len(request.prompt) for request in batch)
        # Padding goes on the left, and is masked, so its id does not matter.
        ids = torch.tensor([[0] * (width - len(r.prompt)) + r.prompt for r in batch], device=device)
        mask = torch.tensor([[0] * (width - len(r.prompt)) + [1] * len(r.prompt) for r in batch], device=device)
        positions, cache = (mask.cumsum(1) - 1).clamp(min=0), None
        with torch.inference_mode():
            while True:
                inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
                output = self._model(**inputs, cache=cache, use_cache=True, logits_to_keep=1)
                cache, tokens = output.cache, _sample(output.logits[:, -1].float(), batch)
                for request, token in zip(batch, tokens.tolist(), strict=True):
                    request.sampled.append(token)
                    if token in self.end_tokens or len(request.sampled) == request.limit:
                        request.finish()
                    elif time.monotonic() > deadline:
                        request.finish(MeshError("timeout", f"the generation ran past {self._timeout:g} s (timeout)"))
                rows = [row for row, request in enumerate(batch) if not request.result.done()]
                if not rows:
                    return
                if len(rows) < len(batch):
                    batch, kept = [batch[row] for row in rows], torch.tensor(rows, device=device)
                    cache.reorder_cache(kept)
                    tokens, mask, positions = tokens[kept], mask[kept], positions[kept]
                ids, positions = tokens[:, None], positions[:, -1:] + 1
                mask = torch.cat([mask, mask.new_ones(len(batch), 1)], dim=1)


def _sample(logits: Any, batch: list[_Request]) -> Any:
    """One token a row. Each row draws from its own generator, so a seed does not depend on the batch."""
    settings = [(max(r.temperature, 1e-6), r.top_p, r.random.random()) for r in batch]
    temperature, top_p, draw = torch.tensor(settings, device=logits.device).split(1, dim=1)
    probabilities = torch.softmax((logits - logits.amax(dim=1, keepdim=True)) / temperature, dim=1)
    if probabilities.isnan().any():
        raise FloatingPointError("the model's logits are not finite")
    if any(request.top_p < 1 for request in batch):
        ordered, order = probabilities.sort(dim=1, descending=True)
        ordered[(ordered.cumsum(dim=1) - ordered >= top_p) & (top_p < 1)] = 0
        probabilities = probabilities.scatter(1, order, ordered)
    # Far faster than torch.multinomial. The point is above zero, so a token without mass is never drawn.
    cumulative = probabilities.cumsum(dim=1)
    point = (draw * cumulative[:, -1:]).clamp(min=1e-30)
    tokens = torch.searchsorted(cumulative, point.contiguous())[:, 0]
    greedy = torch.tensor([request.temperature == 0 for request in batch], device=logits.device)
    return torch.where(greedy, logits.argmax(dim=1), tokens)
