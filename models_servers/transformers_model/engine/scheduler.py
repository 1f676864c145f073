"""Which requests each step serves. They join and leave between steps. One thread calls all of this."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from models_servers.tokens.engine import Chunk, GenerationRequest, Token
from models_servers.transformers_model.engine.prompt_scores import prompt_tokens
from models_servers.transformers_model.engine.sampler import SampledTokens, Sampler, SamplingInput
from models_servers.transformers_model.engine.step import Runner, Sequence, Step
from ng_core.modeling.devices import to_device
from ng_core.modeling.grammar import GrammarError
from ng_core.modeling.masks import ruled_out, stacked
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request

logger = logging.getLogger(__name__)
# A request joins only if each that runs could then grow by this many tokens. Or it would soon be set aside again.
_HEADROOM = 32
_SMALLEST_CHUNK = 64


@dataclass(eq=False)
class Request:
    params: GenerationRequest
    seed: int
    # Takes new tokens, and then None or an error.
    deliver: Callable[[Chunk | MeshError | None], object]
    tokens: list[Token] = field(default_factory=list)
    # It is set when the request first runs, so that its wait in the queue does not count.
    deadline: float = float("inf")
    is_over: bool = False

    def __post_init__(self) -> None:
        self.sequence = Sequence(list(self.params.prompt.ids), pictures=list(self.params.prompt.pictures))
        self.matcher = self.params.grammar.matcher() if self.params.grammar else None
        self.prompt_tokens: list[Token] = []

    @property
    def tokens_left(self) -> int:
        """To be drawn."""
        return self.params.max_tokens - len(self.tokens) - self.sequence.is_pending

    def end(self, error: MeshError | None = None) -> None:
        if not self.is_over:
            self.is_over = True
            self.deliver(error)


@dataclass(frozen=True)
class Limits:
    rows: int
    # Tokens of prompts in one step.
    chunk: int
    # Seconds for one request.
    timeout: float


class Scheduler:
    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        end_tokens: frozenset[int],
        limits: Limits,
        device: torch.device,
        looks_ahead: bool,
    ) -> None:
        """With `looks_ahead`, a step is started before the last one's tokens are read. So the device never waits for
        the host, and a request that has ended costs one more token.
        """
        self.runner = runner
        self._sampler = sampler
        self._end_tokens = end_tokens
        self._looks_ahead = looks_ahead
        # The second is lower for a while after memory has run out.
        self._usual_limits = self._limits = limits
        # Oldest first.
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self._free_rows = list(reversed(range(limits.rows)))
        self._last_ids = torch.zeros(limits.rows, dtype=torch.int64, device=device)
        self._unread: tuple[list[Request], SampledTokens] | None = None
        self.version = 0
        self.times_set_aside = 0

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self._unread)

    def advance(self) -> None:
        """One step. Whatever goes wrong in it, the next can follow."""
        try:
            self._step()
            if not self.has_work:
                self._limits = self._usual_limits
                self.runner.idle()
            return
        except torch.OutOfMemoryError as error:
            is_least = len(self.running) <= 1 and self._limits.chunk <= _SMALLEST_CHUNK
            failure = _engine_error(error) if is_least else None
        except Exception as error:
            logger.exception("a step failed")
            failure = _engine_error(error)
        # Outside the handlers, whose tracebacks hold the step's tensors.
        if failure:
            for request in self.running:
                request.end(failure)
        else:
            rows = max(1, len(self.running) // 2)
            chunk = max(self._limits.chunk // 2, _SMALLEST_CHUNK)
            self._limits = replace(self._limits, rows=rows, chunk=chunk)
            logger.warning("a step ran out of memory, so for now at most %d requests run at once", rows)
        self._unread = None
        self._start_over(free=True)

    def interrupt(self, *, free: bool) -> None:
        """Before the weights change. No cache outlives them: each request is read again, and goes on where it was."""
        self._read()
        self._start_over(free=free)
        self._limits = self._usual_limits

    def _step(self) -> None:
        for request in [request for request in self.running if request.is_over]:
            self._stop(request)
        step = Step(self._limits.chunk)
        if self._continue_running(step):
            self._admit(step)
        launched = self._launch(step) if step.ids else None
        self._read()
        if launched:
            self._unread = launched
            for request in launched[0]:
                request.sequence.is_pending = True
        if not self._looks_ahead:
            self._read()

    def _continue_running(self, step: Step) -> bool:
        """Where the cache is full, the newest request makes way. False if one had to."""
        has_room = True
        index = 0
        while index < len(self.running):
            request = self.running[index]
            is_alone = len(self.running) == 1
            if not request.tokens_left or self.runner.schedule(request.sequence, step, 0, is_alone):
                index += 1
                continue
            has_room = False
            newest = self.running[-1]
            self._stop(newest)
            if is_alone:
                newest.end(_too_long(newest))
            else:
                self.waiting.appendleft(newest)
                self.times_set_aside += 1
        return has_room

    def _admit(self, step: Step) -> None:
        """In the order of their arrival. Only the newest can have part of its prompt left, and then no budget is."""
        spare = sum(min(request.tokens_left, _HEADROOM) for request in self.running) if self.waiting else 0
        while self.waiting and len(self.running) < self._limits.rows and step.budget > 0:
            request = self.waiting[0]
            is_alone = not self.running
            if not request.is_over:
                request.sequence.row = self._free_rows[-1]
                spare += min(request.tokens_left, _HEADROOM)
                if self.runner.schedule(request.sequence, step, 0 if is_alone else spare, is_alone):
                    self._free_rows.pop()
                    self.running.append(request)
                    request.deadline = min(request.deadline, time.monotonic() + self._limits.timeout)
                elif is_alone:
                    request.end(_too_long(request))
                else:
                    return
            self.waiting.popleft()

    def _launch(self, step: Step) -> tuple[list[Request], SampledTokens] | None:
        logits = self.runner.run(step, self._last_ids)
        if not step.draws:
            return None
        by_sequence = {request.sequence: request for request in self.running}
        requests = [by_sequence[sequence] for sequence in step.draws]
        inputs = [SamplingInput(r.params, r.seed, len(r.sequence) - len(r.params.prompt)) for r in requests]
        for request in requests:
            if request.params.scores_prompt and not (request.tokens or request.sequence.is_pending):
                all_logits = self.runner.all_logits(request.params.prompt)
                request.prompt_tokens = prompt_tokens(request.params, all_logits, self.version)
        if any(request.matcher for request in requests):
            # A mask follows from the last token. The device is busy with this step's pass meanwhile.
            self._read()
            _apply_grammars(logits, requests)
        sampled = self._sampler(logits, inputs)
        if self._looks_ahead:
            rows = torch.tensor([sequence.row for sequence in step.draws])
            self._last_ids[to_device(rows, self._last_ids.device)] = sampled.ids
        return requests, sampled

    def _read(self) -> None:
        """Wait for the tokens of the step that was launched last but one, or last, and hand them out."""
        if not self._unread:
            return
        requests, sampled = self._unread
        self._unread = None
        tokens = sampled.tokens([request.params for request in requests], self.version)
        now = time.monotonic()
        for request, token in zip(requests, tokens, strict=True):
            request.sequence.is_pending = False
            if request.is_over:
                continue
            request.tokens.append(token)
            request.sequence.ids.append(token.id)
            if request.matcher:
                request.matcher.advance(token.id)
            is_done = token.id in self._end_tokens or not request.tokens_left
            cached = request.sequence.cached_tokens or 0
            if request.params.streamed or request.params.stop:
                request.deliver(Chunk([token], cached, request.prompt_tokens))
            elif is_done:
                request.deliver(Chunk(request.tokens, cached, request.prompt_tokens))
            if is_done:
                request.end()
            elif now > request.deadline:
                request.end(
                    MeshError(ErrorType.TIMEOUT, f"the generation ran past {self._limits.timeout:g} s (timeout)")
                )

    def _stop(self, request: Request) -> None:
        self.running.remove(request)
        self.runner.release(request.sequence)
        self._free_rows.append(request.sequence.row)
        request.sequence.computed = 0

    def _start_over(self, *, free: bool) -> None:
        self.runner.clear(free=free)
        self.waiting.extendleft(reversed(self.running))
        self.running = []
        self._free_rows = list(reversed(range(self._usual_limits.rows)))
        for request in self.waiting:
            request.sequence.computed = 0
            request.sequence.is_pending = False


def _apply_grammars(logits: torch.Tensor, requests: list[Request]) -> None:
    """Rule out, in each request's row, what its grammar does not allow."""
    masks: dict[int, bytes] = {}
    for row, request in enumerate(requests):
        if request.matcher and not request.is_over:
            try:
                masks[row] = request.matcher.mask()
            except GrammarError as error:
                request.end(bad_request(f"the schema can't be enforced: {error}"))
    if masks:
        unrestricted = b"\xff" * len(next(iter(masks.values())))
        all_masks = stacked([masks.get(row, unrestricted) for row in range(len(requests))], logits.device)
        logits.masked_fill_(ruled_out(all_masks, logits.shape[1]), -torch.inf)


def _engine_error(error: Exception) -> MeshError:
    return MeshError(ErrorType.ENGINE_ERROR, f"transformers failed: {type(error).__name__}: {error}", retryable=True)


def _too_long(request: Request) -> MeshError:
    message = f"the device's free memory can't hold the cache of even one request with {len(request.sequence)} tokens"
    return MeshError(ErrorType.ENGINE_ERROR, message, retryable=True)
