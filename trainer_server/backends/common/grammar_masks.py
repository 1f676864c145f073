"""The masks under which samples' tokens were drawn, worked out again from their grammars."""

import functools
from typing import Any

from ng_core.modeling.grammar import GrammarCompiler, GrammarError
from ng_core.protocol.errors import RunError
from trainer_server.data.batching import TrainingSample


class GrammarMasks:
    def __init__(self, tokenizer: Any, vocabulary_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary_size = vocabulary_size

    def of(self, sample: TrainingSample) -> list[bytes | None]:
        """For each token with loss. None where it was drawn freely."""
        by_position: dict[int, bytes] = {}
        for start, end, lark in sample.grammars:
            try:
                by_position.update(enumerate(self._compiler.compile(lark).masks(sample.ids[start:end]), start))
            except GrammarError as error:
                cause = "the trainer and the sampler must have the same tokenizer and release of llguidance"
                raise RunError(f"a reply's grammar can't be followed ({error}); {cause}") from None
        return [by_position.get(position) for position in sample.positions]

    @functools.cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self._tokenizer, self._vocabulary_size)
