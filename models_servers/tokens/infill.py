"""Fill-in-the-middle: the prompt for the text that is missing between a prefix and a suffix. No I/O."""

import re
from collections.abc import Container
from typing import Annotated

from pydantic import AfterValidator

_SLOT = re.compile(r"\{(prefix|suffix)\}")
# The tokens before the prefix, the suffix and the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
)


def _with_both_slots(template: str) -> str:
    if sorted(_SLOT.findall(template)) != ["prefix", "suffix"]:
        raise ValueError("must hold {prefix} and {suffix}, once each")
    return template


InfillTemplate = Annotated[str, AfterValidator(_with_both_slots)]


def template_for(vocabulary: Container[str]) -> str | None:
    known = (markers for markers in _MARKERS if all(marker in vocabulary for marker in markers))
    return next((f"{before}{{prefix}}{between}{{suffix}}{after}" for before, between, after in known), None)


def filled(template: str, prefix: str, suffix: str) -> str:
    """In one pass, because the user's code may itself hold `{suffix}`."""
    return _SLOT.sub(lambda slot: prefix if slot[1] == "prefix" else suffix, template)
