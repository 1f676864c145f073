"""The engine behind `tinker_model`: each reply is one call of Tinker's SDK, which retries and waits out rate limits."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING

import tinker

from models_servers.hosted.pacing import Pacer
from models_servers.tinker_model.config import TinkerConfig
from models_servers.tokens.engine import Chunk, Engine, GenerationRequest, Token, Weights, weights_missing
from ng_core.interop.tinker.service import Service
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.weights import Abilities

if TYPE_CHECKING:
    from ng_core.modeling.language_model import Description

logger = logging.getLogger(__name__)
_SEEDS = 2**31
_SECONDS_TO_CLOSE = 2
Alternatives = Sequence[Sequence[tuple[int, float]] | None]


class TinkerEngine(Engine):
    """`switch_to` gives it its first weights."""

    gives_raw_logprobs = True
    takes_grammars = False

    def __init__(self, service: Service, model: "Description", config: TinkerConfig) -> None:
        self.window = service.model.max_context_length or model.context_length
        self._service = service
        self._base_model = config.model_name
        self._end_tokens = model.end_tokens
        rate = config.requests_per_minute and config.requests_per_minute / config.replicas
        self._pacer = Pacer(rate, max_pauses=0)

    def abilities(self) -> Abilities:
        return Abilities(tinker_model=self._base_model, can_sleep=False)

    async def switch_to(self, path: str | None, version: int) -> None:
        """Without a path, it is the base model. Replies that have begun end on the weights that they began with."""
        create = self._service.client.create_sampling_client
        with self._service.errors_as_ours():
            # The first one opens a session, which blocks.
            pending = await asyncio.to_thread(create, model_path=path, base_model=None if path else self._base_model)
            client = await pending.result_async(self._service.timeout)
        if (found := client.get_base_model()).partition(":")[0] != self._base_model.partition(":")[0]:
            raise MeshError(ErrorType.BAD_WEIGHTS, f"{path} was trained from '{found}', not '{self._base_model}'")
        self._client = client
        self._version = version
        self.missing = None

    async def load(self, weights: Weights) -> None:
        await self.switch_to(weights.reference, weights.version)

    async def restore(self, weights: Weights) -> None:
        try:
            await self.load(weights)
        except MeshError as error:
            self.missing = weights_missing(f"version {weights.version} must be pushed again: {error.message}")
            logger.warning("%s", self.missing.message)

    async def aclose(self) -> None:
        # A session that is not closed ends once its heartbeats stop.
        with contextlib.suppress(Exception):
            await self._service.client.close("success").result_async(_SECONDS_TO_CLOSE)

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[Chunk, None]:
        if request.prompt.pictures:
            raise bad_request("tinker_model takes no pictures")
        await self._pacer.take_turn()
        if self.missing:
            raise weights_missing(self.missing.message)
        version = self._version
        with self._service.errors_as_ours():
            response = await self._submit(request).result_async(self._service.timeout)
        [sequence] = response.sequences
        tokens = _tokens(sequence.tokens, sequence.logprobs, sequence.topk_logprobs, version, request.top_logprobs)
        # It would otherwise pass for a reply that was cut, and the end of the turn would never be learnt.
        if sequence.stop_reason == "stop" and not self._end_tokens.intersection(sequence.tokens):
            raise MeshError(ErrorType.UPSTREAM_BAD_REPLY, "Tinker ended a reply without its end token")
        scored = _prompt_tokens(request, response, version) if request.scores_prompt else []
        yield Chunk(tokens, response.prompt_cache_hit_tokens, scored)

    def _submit(self, request: GenerationRequest) -> tinker.APIFuture[tinker.SampleResponse]:
        seed = request.rollout_seed if request.seed is None else request.seed
        params = tinker.SamplingParams(
            max_tokens=request.max_tokens,
            seed=None if seed is None else seed % _SEEDS,
            # It takes ids or strings, but not both. The layer above finds the strings.
            stop=sorted(self._end_tokens),
            temperature=request.temperature,
            top_k=request.top_k or -1,
            top_p=request.top_p,
        )
        return self._client.sample(
            tinker.ModelInput.from_ints(list(request.prompt.ids)),
            num_samples=1,
            sampling_params=params,
            include_prompt_logprobs=request.scores_prompt,
            topk_prompt_logprobs=request.top_logprobs if request.scores_prompt else 0,
            topk_sample_logprobs=request.top_logprobs,
        )


def _prompt_tokens(request: GenerationRequest, response: tinker.SampleResponse, version: int) -> list[Token]:
    """Tinker has an empty entry for the prompt's first token, and SkyRL has none."""
    if not (ids := request.prompt.ids[1:]):
        return []
    logprobs = (response.prompt_logprobs or [])[-len(ids) :]
    alternatives = (response.topk_prompt_logprobs or [])[-len(ids) :]
    return _tokens(ids, logprobs, alternatives, version, request.top_logprobs)


def _tokens(
    ids: Sequence[int],
    logprobs: Sequence[float | None] | None,
    alternatives: Alternatives | None,
    version: int,
    top_logprobs: int,
) -> list[Token]:
    numbers = [logprob for logprob in logprobs or () if logprob is not None]
    if len(numbers) != len(ids):
        raise MeshError(ErrorType.UPSTREAM_BAD_REPLY, f"Tinker gave {len(numbers)} log-probs for {len(ids)} tokens")
    if top_logprobs and len(alternatives or ()) != len(ids):
        raise bad_request("this Tinker service gives no top_logprobs")
    tops = [tuple(top or ()) for top in alternatives] if top_logprobs and alternatives else [()] * len(ids)
    return [Token(id, logprob, version, top) for id, logprob, top in zip(ids, numbers, tops, strict=True)]
