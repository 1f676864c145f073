"""Sampling from engines that are HTTP servers, only ever with the weights that were last pushed."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from models_servers.hosted.upstream import Endpoint, Upstream, UpstreamError
from models_servers.tokens.engine import Chunk, Engine, GenerationRequest, Token, Weights
from models_servers.tokens.engine_watch import EngineWatch
from models_servers.tokens.served_config import ServedConfig
from models_servers.tokens.served_lora import AdapterShape
from models_servers.tokens.served_pictures import PictureFolder
from models_servers.tokens.served_routes import (
    EngineRoutes,
    Piece,
)
from models_servers.tokens.served_survey import Launch, Survey
from models_servers.tokens.served_weights import Loader, WeightSwitcher
from ng_core.modeling.grammar import Grammar, GrammarError, is_forced
from ng_core.modeling.lora import adapted_layer
from ng_core.modeling.weight_files import shapes_in
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.weights import Abilities, SharedTensors

logger = logging.getLogger(__name__)
# A streamed reply is asked for in pieces that grow, each extending the last, which the engine has in its cache.
_FIRST_PIECE = 4
_LARGEST_PIECE = 64
_ROUNDING = 1e-4


class ServedEngine(EngineRoutes, Engine):
    """One or more engines that we launch, or that are already running."""

    window = 0
    # Set for a model that takes pictures.
    pictures: PictureFolder

    def __init__(
        self, upstream: Upstream, config: ServedConfig, end_tokens: frozenset[int], adapter: AdapterShape | None
    ) -> None:
        """`adapter` is the one that a trainer would like to push."""
        self.upstream = upstream
        self.config = config
        self.end_tokens = sorted(end_tokens)
        self._wanted_adapter = adapter
        self.launches: dict[Endpoint, Launch] = {}
        self.watch = EngineWatch(self.name, upstream.endpoints, self.cards, self.ask_scheduler, config.timeout)
        self.survey = Survey(self, upstream, config, self.launches, self.watch)
        self._switcher = WeightSwitcher(self, self.survey, self.watch, config, adapter)

    @property
    def weights(self) -> Weights | None:
        return self._switcher.current

    def abilities(self) -> Abilities:
        return self.survey.abilities(self._wanted_adapter)

    async def connect(self) -> None:
        await self.survey.wait_for_one()
        self.window = self.survey.window
        if self.config.lora and not self.survey.serves(self._wanted_adapter):
            logger.warning("%s can't serve the trainer's adapter, so that is merged into whole weights", self.name)

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[Chunk, None]:
        ids: list[int] = []
        while left := request.max_tokens - len(ids):
            # An engine starts a grammar afresh with each request, so such a reply must come in one piece.
            asked = min(left, _piece_size(len(ids))) if request.streamed and not request.grammar else left
            seed = None if request.seed is None else request.seed + len(ids)
            rollout_seed = None if request.rollout_seed is None else request.rollout_seed + len(ids)
            prompt = request.prompt.followed_by(ids)
            rest = replace(request, prompt=prompt, max_tokens=asked, seed=seed, rollout_seed=rollout_seed)
            rest = replace(rest, scores_prompt=request.scores_prompt and not ids)
            piece = await self.upstream.retrying(partial(self._attempt, rest), request.rollout)
            if request.grammar and piece.aborted:
                continue
            if request.grammar:
                await asyncio.to_thread(self._check_grammar, request.grammar, piece.tokens)
            version = _version_in(piece.label)
            tokens = [token._replace(version=version) for token in piece.tokens]
            yield Chunk(tokens, piece.cached_tokens, piece.prompt_tokens)
            ids += [token.id for token in piece.tokens]
            if not piece.aborted and len(piece.tokens) < asked:
                return

    def _check_grammar(self, grammar: Grammar, tokens: list[Token]) -> None:
        """The engine has made masks of its own. The trainer will use ours, and take the log-probs to be under them."""
        try:
            for token, mask in zip(tokens, grammar.masks(token.id for token in tokens), strict=True):
                if is_forced(mask) and token.logprob < -_ROUNDING:
                    raise GrammarError("a forced token has a log-prob below 0")
        except GrammarError as error:
            message = f"{self.name} did not sample under the grammar ({error}). {self._grammar_advice()}"
            raise MeshError(ErrorType.ENGINE_ERROR, message) from None

    def _grammar_advice(self) -> str:
        return f"For a grammar it must run with {' '.join(self.grammar_flag)}, and without a reasoning parser"

    async def _attempt(self, request: GenerationRequest, endpoint: Endpoint) -> Piece:
        if not await self._admit(endpoint):
            return Piece([], None, aborted=True)
        try:
            with self._switcher.uninterrupted(endpoint) if request.grammar else nullcontext():
                piece = await self._sample_current(endpoint, request)
        except UpstreamError as error:
            error.message = f"{self.name} at {error.message}"
            if request.grammar and error.type == ErrorType.UPSTREAM_REJECTED:
                error.message += f". {self._grammar_advice()}"
            if error.retryable:
                self._switcher.distrust(endpoint)
            raise
        finally:
            self._switcher.finish(endpoint)
        if piece.aborted and not self._switcher.is_switching:
            raise UpstreamError(ErrorType.UPSTREAM_UNAVAILABLE, f"{endpoint.url} aborted a request")
        if self.weights is None or piece.label == self.weights.label:
            return piece
        # The engine has restarted unnoticed. What it sampled from other weights is dropped.
        self._switcher.distrust(endpoint)
        return Piece([], None, aborted=True)

    async def _admit(self, endpoint: Endpoint) -> bool:
        await self._switcher.wait_until_awake()
        if launch := self.launches.get(endpoint):
            await launch.process.ready.wait()
        try:
            return await self._switcher.admit(endpoint)
        except MeshError as error:
            if error.type == ErrorType.WEIGHTS_MISSING:
                self.missing = error
            raise

    async def _sample_current(self, endpoint: Endpoint, request: GenerationRequest) -> Piece:
        adapter = self.weights.label if self.weights and self.weights.adapter else None
        try:
            return await self.sample(endpoint, request, adapter)
        except UpstreamError as error:
            # An engine that has restarted refuses the name of the adapter that it has lost.
            if adapter and not error.retryable:
                label = await self.label_or_empty(endpoint)
                if label != adapter:
                    return Piece([], label, aborted=False)
            raise

    async def load(self, weights: Weights) -> None:
        endpoints = await self.survey.answering()
        if weights.adapter and not self.survey.serves(_shape_of(weights)):
            raise bad_request(f"{self.name} was not started for an adapter of this rank on these layers")
        await self._switch_all(weights, endpoints, self._switcher.load_files)

    async def copy(self, weights: Weights, shared: SharedTensors) -> None:
        if weights.adapter or not self.survey.reads_memory():
            raise bad_request(f"{self.name} takes only whole weights from shared memory, and only with `launch: true`")

        async def load(endpoint: Endpoint, weights: Weights) -> None:
            with self.launches[endpoint].orders.placed(shared):
                await self.load_ordered(endpoint)

        await self._switch_all(weights, await self.survey.answering(), load)

    async def restore(self, weights: Weights) -> None:
        self._switcher.current = weights

    async def sleep(self) -> None:
        await self._switcher.release_all()

    async def _switch_all(
        self, weights: Weights, endpoints: list[Endpoint], load: Loader, *, together: bool = False
    ) -> None:
        await self._switcher.switch_all(weights, endpoints, load, together=together)
        self.missing = None


def _version_in(label: str | None) -> int:
    """A pushed label starts with its version. Any other means the model's own weights."""
    match = re.match(r"\d+", label or "")
    return int(match[0]) if match else 0


def _piece_size(sampled: int) -> int:
    return max(_FIRST_PIECE, min(sampled, _LARGEST_PIECE))


def _shape_of(weights: Weights) -> AdapterShape | None:
    assert weights.adapter and weights.folder
    layers = (adapted_layer(name) or name for name in shapes_in(Path(weights.folder)))
    return AdapterShape.of_layers(weights.adapter.rank, layers)
