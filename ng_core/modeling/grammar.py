"""Which tokens a grammar allows at each place of a reply. Samplers and the trainer ask here, so that they agree."""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llguidance import LLMatcher

_GRAMMARS_KEPT = 64
# What llguidance says before and after the cause: places in our grammar, which its user has never seen.
_PLACE = re.compile(r"\Aat \d+\(\d+\): |\n *\d+ \| .*|\n<non-verbose/>", re.DOTALL)


class GrammarError(ValueError):
    """A grammar can't be compiled or followed."""


class Matcher:
    """One reply's way through a grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def mask(self) -> bytes:
        """A bit for each token, the lowest first. It is set if the token may come next."""
        mask = self._matcher.compute_bitmask()
        _raise_error_of(self._matcher)
        return mask

    def advance(self, token_id: int) -> None:
        """If the token is not allowed, the next `mask` raises."""
        self._matcher.consume_token(token_id)


@dataclass(frozen=True)
class Grammar:
    # In llguidance's dialect. It ends with an end token, so it needs to know nothing else of the model.
    lark: str
    _at_start: "LLMatcher"

    def matcher(self) -> Matcher:
        return Matcher(self._at_start.deep_copy())

    def masks(self, token_ids: Iterable[int]) -> Iterator[bytes]:
        """The mask under which each token of a reply was drawn."""
        matcher = self.matcher()
        for place, token_id in enumerate(token_ids):
            mask = matcher.mask()
            if not mask[token_id // 8] >> token_id % 8 & 1:
                raise GrammarError(f"the grammar does not allow the id {token_id} at place {place} of the reply")
            matcher.advance(token_id)
            yield mask


class GrammarCompiler:
    """It takes about a second to make. Any thread may call it."""

    def __init__(self, tokenizer: Any, vocabulary_size: int) -> None:
        from llguidance.hf import from_tokenizer

        try:
            self._tokenizer = from_tokenizer(tokenizer, max(vocabulary_size, len(tokenizer)))
        except ValueError as error:
            raise GrammarError(f"llguidance can't read this model's tokenizer: {error}") from None
        added: dict[str, int] = tokenizer.get_added_vocab()
        # A grammar's text never stands for one of these. It names them by id.
        self.control_tokens = {text: id for text, id in added.items() if self._tokenizer.is_special_token(id)}
        self.compile = functools.lru_cache(_GRAMMARS_KEPT)(self._compile)

    def _compile(self, lark: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        _raise_error_of(matcher)
        grammar = Grammar(lark, matcher)
        grammar.matcher().mask()
        return grammar


def is_forced(mask: bytes) -> bool:
    """Whether it allows only one token."""
    return int.from_bytes(mask).bit_count() == 1


def _raise_error_of(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        cause = _PLACE.sub("", matcher.get_error())[:1000]
        raise GrammarError("no text fits it" if cause == "NoExtensionBias" else cause)
