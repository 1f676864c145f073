"""One reply from an engine's tokens: where it stops, and what can be shown of it so far."""

import math
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from models_servers.tokens.engine import Chunk, Engine, GenerationRequest, Token
from models_servers.tokens.families.reading import without_partial
from ng_core.jsontext import Json
from ng_core.protocol.episode import KeptTokens
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError

# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + n): byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


@dataclass(frozen=True)
class Generation:
    """`tokens` are all that was sampled. `text` leaves out the end token or the stop string."""

    tokens: list[Token]
    text: str
    cut: bool
    stop_string: str = ""
    # Of the prompt.
    cached_tokens: int = 0
    prompt_tokens: Sequence[Token] = ()
    # What it was held to.
    grammar: str | None = None
    kept: KeptTokens | None = None

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]


async def sample(
    engine: Engine,
    request: GenerationRequest,
    tokenizer: Any,
    end_tokens: frozenset[int],
    show: Callable[[Generation], Awaitable[None]] | None,
) -> Generation:
    from tokenizers.decoders import DecodeStream

    # Decoding one token at a time holds back the bytes of a character that is not yet whole.
    decoder = DecodeStream(skip_special_tokens=False)
    text = ""
    tokens: list[Token] = []
    first: Chunk | None = None

    def generation(text: str, *, cut: bool, stop_string: str = "") -> Generation:
        assert first
        grammar = request.grammar.lark if request.grammar else None
        return Generation(tokens, text, cut, stop_string, first.cached_tokens, first.prompt_tokens, grammar)

    async with aclosing(engine.generate(request)) as chunks:
        async for chunk in chunks:
            if not tokens:
                first = chunk
            for token in chunk.tokens:
                if not math.isfinite(token.logprob):
                    message = "the engine gave a log-prob that is not finite, as when a model overflows in float16"
                    raise MeshError(ErrorType.ENGINE_ERROR, message)
                tokens.append(token)
                if token.id in end_tokens:
                    return generation(_decode(tokenizer, tokens[:-1]), cut=False)
                if request.stop or show:
                    new = decoder.step(tokenizer.backend_tokenizer, token.id) or ""
                    text += new
                    if found := _first_stop(text, len(new), request.stop):
                        end, stop = found
                        return generation(text[:end], cut=False, stop_string=stop)
            # A weight update can interrupt an engine before its first token, and no tokens are no sample.
            if show and tokens:
                await show(generation(without_partial(text, request.stop), cut=True))
    if not tokens:
        raise MeshError(ErrorType.ENGINE_ERROR, "the engine gave no token", retryable=True)
    return generation(_decode(tokenizer, tokens), cut=True)


def chat_logprobs(tokens: list[Token], tokenizer: Any) -> Json:
    def entry(id: int, logprob: float) -> Json:
        text = tokenizer.decode([id])
        return {"token": text, "logprob": logprob, "bytes": _bytes_of(id, text, tokenizer)}

    return {"content": [entry(t.id, t.logprob) | {"top_logprobs": [entry(*top) for top in t.top]} for t in tokens]}


def completion_logprobs(tokens: Sequence[Token], tokenizer: Any, first_id: int | None = None) -> Json:
    """`first_id` is that of an echoed prompt's first token. Nothing stands before it, so it has no log-prob."""
    from tokenizers.decoders import DecodeStream

    unscored = [] if first_id is None else [first_id]
    ids = [*unscored, *(token.id for token in tokens)]
    decoder = DecodeStream(skip_special_tokens=False)
    lengths = [len(decoder.step(tokenizer.backend_tokenizer, id) or "") for id in ids]
    # The likeliest last, so that it stays where two tokens have the same text.
    tops = [{tokenizer.decode([id]): logprob for id, logprob in reversed(token.top)} for token in tokens]
    return {
        "tokens": [tokenizer.decode([id]) for id in ids],
        "token_logprobs": [None] * len(unscored) + [token.logprob for token in tokens],
        "top_logprobs": [None] * len(unscored) + [dict(reversed(top.items())) for top in tops],
        "text_offset": list(accumulate(lengths, initial=0))[:-1],
    }


def _first_stop(text: str, new_characters: int, stops: list[str]) -> tuple[int, str] | None:
    """Return the place of the earliest stop string that reaches into the text's new end, and that string."""
    searched = len(text) - new_characters
    places = [(text.find(stop, max(0, searched - len(stop))), stop) for stop in stops]
    return min(((place, stop) for place, stop in places if place >= 0), default=None)


def _bytes_of(id: int, text: str, tokenizer: Any) -> list[int]:
    """A token may hold part of a character, which its text can't."""
    piece = tokenizer.convert_ids_to_tokens(id) if "\ufffd" in text else ""
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return [int(piece[1:-1], 16)]
    return [_BYTES[sign] for sign in piece] if piece and set(piece) <= _BYTES.keys() else list(text.encode())


def _decode(tokenizer: Any, tokens: list[Token]) -> str:
    return str(tokenizer.backend_tokenizer.decode([token.id for token in tokens], skip_special_tokens=False))
