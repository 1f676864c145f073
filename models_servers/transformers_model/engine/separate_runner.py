"""The runner for any architecture, and a slow one: each sequence has transformers' own cache and its own pass."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedModel

from models_servers.transformers_model.engine.prompt_scores import PART_TOKENS
from models_servers.transformers_model.engine.step import Runner, Sequence, Step
from ng_core.protocol.prompt import Prompt

_DEFAULT_TOKENS = 65536
# In transformers' releases and architectures.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class SeparateRunner(Runner):
    """It reads a prompt whole, because not every kind of cache can be filled in parts, and needs ids on the host."""

    def __init__(self, model: PreTrainedModel, max_cache_tokens: int | None) -> None:
        self._model = model
        self._limit = max_cache_tokens or _DEFAULT_TOKENS
        # What each sequence's last pass gave back for the next.
        self._caches: dict[Sequence, dict[str, Any]] = {}
        self._tokens = 0

    def schedule(self, sequence: Sequence, step: Step, spare: int, is_alone: bool) -> bool:
        count = len(sequence) - sequence.computed
        if self._tokens + count + spare > self._limit and not is_alone:
            return False
        self._tokens += count
        self._caches.setdefault(sequence, {})
        step.budget -= count - 1
        step.add(sequence, count)
        return True

    def run(self, step: Step, last_ids: torch.Tensor) -> torch.Tensor:
        logits = []
        for sequence, run in zip(step.draws, step.runs, strict=True):
            ids = torch.tensor([step.ids[run.start : run.start + run.length]], device=self._model.device)
            output = self._model(input_ids=ids, use_cache=True, logits_to_keep=1, **self._caches[sequence])
            self._caches[sequence] = {name: output[name] for name in output if name in _CACHE_NAMES}
            if not self._caches[sequence]:
                raise TypeError("the model gives back no cache")
            logits.append(output.logits[0, -1])
        return torch.stack(logits)

    def all_logits(self, prompt: Prompt) -> Iterable[torch.Tensor]:
        output = self._model(input_ids=torch.tensor([prompt.ids], device=self._model.device), use_cache=False)
        return torch.split(output.logits[0], PART_TOKENS)

    def release(self, sequence: Sequence) -> None:
        if self._caches.pop(sequence, None) is not None:
            self._tokens -= sequence.computed

    def clear(self, *, free: bool) -> None:
        self._caches.clear()
        self._tokens = 0
        if free:
            torch.cuda.empty_cache()
