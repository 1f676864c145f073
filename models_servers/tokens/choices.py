"""Sampling all the choices of one request at once, each with its own seed."""

import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from models_servers.server import Caller
from models_servers.tokens.config import TokenConfig
from models_servers.tokens.engine import Engine, GenerationRequest
from models_servers.tokens.kept import KeptCompletions
from models_servers.tokens.kept_tokens import kept_tokens
from models_servers.tokens.parameters import Parameters
from models_servers.tokens.sampling import Generation, sample
from ng_core.background import together
from ng_core.modeling.grammar import Grammar
from ng_core.protocol.episode import MAX_KEPT_TOKENS
from ng_core.protocol.errors import bad_request
from ng_core.protocol.prompt import Prompt

if TYPE_CHECKING:
    from ng_core.modeling.language_model import Description


_REMEMBERED_ROLLOUTS = 65536
# It is given a choice's index and all of that choice's text so far.
ShowText = Callable[[int, str], Awaitable[None]]


class ChoiceSampler:
    def __init__(self, engine: Engine, model: "Description", config: TokenConfig, kept: KeptCompletions) -> None:
        self._engine = engine
        self._model = model
        self._config = config
        self._kept = kept
        # The last one given to each rollout that has no trace to count in.
        self._sample_numbers = OrderedDict[str, int]()

    async def sample(
        self,
        prompt: Prompt,
        params: Parameters,
        caller: Caller,
        *,
        room: int,
        top_logprobs: int | None,
        show: ShowText,
        grammar: Grammar | None = None,
        scores_prompt: bool = False,
        may_keep: bool = True,
    ) -> list[Generation]:
        """`room` is the most tokens that a choice may have. With `top_logprobs` None, the reply shows no log-probs."""
        # A kept completion has only ids, which would be learnt from without their pictures.
        is_kept = may_keep and bool(self._config.keep_completions) and not (caller.trace or prompt.pictures)
        # Feedback on a sample from a truncated distribution is refused, so that needs no log-probs.
        may_train = caller.trace or (is_kept and params.top_p == 1 and params.top_k <= 0)
        wants_ids = may_train or caller.wants_token_ids or self._config.return_token_id_information
        is_raw = self._engine.gives_raw_logprobs
        if is_raw and top_logprobs is not None and params.temperature not in (0, 1):
            raise bad_request("this engine gives log-probs only at temperature 0 or 1")
        generations = self._kept.add(caller.response_id, prompt.ids, params).generations if is_kept else {}
        records_cut = caller.trace and params.temperature and 0 < params.top_k <= MAX_KEPT_TOKENS and not is_raw
        candidates = min(params.top_k, self._model.vocabulary_size) if records_cut else 0

        async def sample_choice(choice: int) -> Generation:
            async def keep_and_show(so_far: Generation) -> None:
                generations[choice] = so_far
                await show(choice, so_far.text)

            request = GenerationRequest(
                prompt=prompt,
                max_tokens=min(params.max_tokens or self._config.max_new_tokens or room, room),
                temperature=params.temperature,
                top_p=params.top_p,
                top_k=params.top_k if 0 < params.top_k < self._model.vocabulary_size else None,
                top_logprobs=max(top_logprobs or 0, candidates),
                # Greedy sampling honours any seed.
                seed=None if params.seed is None or not params.temperature else _derive_seed(params.seed, choice),
                rollout_seed=self._next_rollout_seed(caller),
                stop=params.stop,
                streamed=caller.stream is not None,
                needs_logprobs=bool(wants_ids) or top_logprobs is not None,
                rollout=caller.rollout,
                grammar=grammar,
                scores_prompt=scores_prompt,
            )
            on_progress = keep_and_show if request.streamed else None
            generation = await sample(self._engine, request, self._model.tokenizer, self._model.end_tokens, on_progress)
            if candidates:
                kept = kept_tokens(generation.tokens, candidates, params.top_p, cuts_jointly=self._engine.cuts_jointly)
                as_asked = [token._replace(top=token.top[: top_logprobs or 0]) for token in generation.tokens]
                generation = replace(generation, tokens=as_asked, kept=kept)
            generations[choice] = generation
            return generation

        try:
            return await together(map(sample_choice, range(params.n)))
        except Exception:
            generations.clear()  # A user who rejects a reply that broke off is not judging the model.
            raise

    def _next_rollout_seed(self, caller: Caller) -> int | None:
        """Each sample of a rollout needs another seed, or two solvers with one prompt would always agree."""
        if not caller.rollout.seed:
            return None
        number = caller.trace.next_sample_number() if caller.trace else self._next_sample_number(caller.rollout.id)
        return _derive_seed(caller.rollout.seed, number)

    def _next_sample_number(self, rollout_id: str) -> int:
        number = self._sample_numbers.pop(rollout_id, -1) + 1
        self._sample_numbers[rollout_id] = number
        if len(self._sample_numbers) > _REMEMBERED_ROLLOUTS:
            self._sample_numbers.popitem(last=False)
        return number


def _derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])
