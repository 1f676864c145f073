"""The embedded engine. One thread decodes; requests join and leave its batch between steps."""

import asyncio
import copy
import logging
import queue
import random
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from models_servers.tokens.engine import Chunk, Engine, Job, Token, Weights, weights_missing
from models_servers.transformers_model.batch import fastest_batch
from ng_core.modeling.language_model import Description
from ng_core.protocol.errors import MeshError

logger = logging.getLogger(__name__)


@dataclass
class _Request:
    job: Job
    # Takes new tokens, then None or an error.
    deliver: Callable[[list[Token] | MeshError | None], object]
    random: random.Random
    tokens: list[Token] = field(default_factory=list)
    deadline: float = float("inf")
    over: bool = False

    @property
    def ids(self) -> list[int]:
        return self.job.prompt.ids + [token.id for token in self.tokens]

    def end(self, error: MeshError | None = None) -> None:
        self.over = True
        self.deliver(error)


class Scheduler(Engine):
    def __init__(self, network: Any, model: Description, max_rows: int, max_cache_tokens: int, timeout: float) -> None:
        self._network, self._end_tokens, self.window = network, model.end_tokens, model.context_length
        self._max_rows, self._max_cache_tokens, self._timeout = max_rows, max_cache_tokens, timeout
        with torch.inference_mode():
            self.batch = fastest_batch(network)
        self.running: list[_Request] = []
        self._waiting: deque[_Request] = deque()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._version = 0
        threading.Thread(target=self._serve, name="scheduler", daemon=True).start()

    async def generate(self, job: Job) -> AsyncGenerator[Chunk, None]:
        if self.missing:
            raise self.missing.with_traceback(None)
        loop, outbox = asyncio.get_running_loop(), asyncio.Queue[list[Token] | MeshError | None]()
        generator = random.Random(job.rollout_seed if job.seed is None else job.seed)
        request = _Request(job, lambda news: loop.call_soon_threadsafe(outbox.put_nowait, news), generator)
        self._inbox.put(lambda: self._waiting.append(request))
        try:
            while (news := await outbox.get()) is not None:
                if isinstance(news, MeshError):
                    raise news
                yield Chunk(news)
        finally:
            request.over = True

    async def load(self, weights: Weights) -> None:
        # Read in full beside the running model, so that a failure changes nothing.
        network, switched = self._network, Future[None]()
        try:
            options = {"config": copy.deepcopy(network.config), "dtype": network.dtype, "attn_implementation": "eager"}
            state = (await asyncio.to_thread(type(network).from_pretrained, weights.folder, **options)).state_dict()
        except Exception as error:
            raise MeshError("bad_weights", f"can't load {weights.folder}: {error}", status=400) from None

        def switch() -> None:
            try:
                network.load_state_dict(state)
                # No cache outlives its weights: what is running is read again, and goes on from where it was.
                self.batch.clear()
            except Exception as error:
                self.missing = weights_missing(f"a weight update broke off: {error}")
                switched.set_exception(MeshError("engine_error", self.missing.message))
                raise
            self._version, self.missing = weights.version, None
            self._waiting.extendleft(reversed(self.running))
            self.running = []
            switched.set_result(None)

        self._inbox.put(switch)
        await asyncio.wrap_future(switched)

    def _serve(self) -> None:
        with torch.inference_mode():
            while True:
                try:
                    while not (self._inbox.empty() and (self.running or self._waiting)):
                        self._inbox.get()()
                    self._step()
                except Exception as error:
                    logger.exception("a step failed")
                    for request in self.running:
                        request.end(_engine_error(error))
                    self.running = []
                    self.batch.clear()

    def _step(self) -> None:
        for row in reversed(range(len(self.running))):
            if self.running[row].over:
                self.batch.remove(row)
                self.running[row] = self.running[-1]
                self.running.pop()
        logits = [self.batch.step([request.tokens[-1].id for request in self.running])] if self.running else []
        logits += self._admit()
        if not self.running:
            return
        for request, token in zip(self.running, _sample(torch.cat(logits), self.running, self._version), strict=True):
            request.tokens.append(token)
            finished = token.id in self._end_tokens or len(request.tokens) == request.job.max_tokens
            if request.job.streamed or request.job.stop:
                request.deliver([token])
            elif finished:
                request.deliver(request.tokens)
            if finished:
                request.end()
            elif time.monotonic() > request.deadline:
                request.end(MeshError("timeout", f"the generation ran past {self._timeout:g} s (timeout)"))

    def _admit(self) -> list[Any]:
        """Let waiting requests in, in order, while there is room, and return their first logits."""
        logits = []
        while self._waiting and len(self.running) < self._max_rows:
            together = [*self.running, self._waiting[0]]
            longest = max(len(request.job.prompt) + request.job.max_tokens for request in together)
            if self.running and len(together) * longest > self._max_cache_tokens:
                break
            if (request := self._waiting.popleft()).over:
                continue
            try:
                logits.append(
                    self.batch.add(request.ids, (other.ids for other in self._waiting if not other.over))[None]
                )
            except Exception as error:  # Out of memory on one long prompt, say, which is no reason to fail the rest.
                request.end(_engine_error(error))
                continue
            request.deadline = min(request.deadline, time.monotonic() + self._timeout)
            self.running.append(request)
        return logits


def _engine_error(error: Exception) -> MeshError:
    return MeshError("engine_error", f"transformers failed: {type(error).__name__}: {error}", retryable=True)


def _sample(logits: Any, requests: list[_Request], version: int) -> list[Token]:
    """One token a row. Each row draws from its own generator, so a seed does not depend on the batch."""
    jobs = [request.job for request in requests]
    settings = [(r.job.temperature, r.job.top_p, r.job.top_k or logits.shape[1], r.random.random()) for r in requests]
    # While another thread loads new weights, torch's default dtype is theirs.
    temperature, top_p, top_k, draw = torch.tensor(settings, dtype=torch.float32, device=logits.device).split(1, dim=1)
    logprobs = torch.log_softmax(logits.float() / temperature.where(temperature > 0, 1), dim=1)
    probabilities = logprobs.exp()
    if rows := [row for row, job in enumerate(jobs) if job.temperature and (job.top_p < 1 or job.top_k)]:
        ordered, order = probabilities[rows].sort(dim=1, descending=True)
        ordered[torch.arange(ordered.shape[1], device=logits.device) >= top_k[rows]] = 0
        mass = ordered.cumsum(dim=1)
        ordered[:, 1:][mass[:, :-1] >= top_p[rows] * mass[:, -1:]] = 0
        probabilities[rows] = ordered.scatter(1, order, ordered)
    # Far faster than torch.multinomial. The point is above zero, so a token without mass is never drawn.
    cumulative = probabilities.cumsum(dim=1)
    ids = torch.searchsorted(cumulative, (draw * cumulative[:, -1:]).clamp(min=1e-30)).clamp(max=logits.shape[1] - 1)
    if any(job.temperature == 0 for job in jobs):
        ids = ids.where(temperature > 0, logits.argmax(dim=1, keepdim=True))
    alternatives = min(max(job.top_logprobs for job in jobs), logits.shape[1])
    values, likeliest = (part.tolist() for part in logprobs.topk(alternatives, dim=1))
    drawn = zip(ids[:, 0].tolist(), logprobs.gather(1, ids)[:, 0].tolist(), strict=True)
    return [
        Token(id, logprob, version, tuple(zip(likeliest[row], values[row], strict=True))[: jobs[row].top_logprobs])
        for row, (id, logprob) in enumerate(drawn)
    ]
