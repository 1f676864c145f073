"""What calls to a model have used."""

from dataclasses import asdict, dataclass
from typing import Any

from pydantic import BaseModel

from ng_core.jsontext import Json


@dataclass(frozen=True, slots=True)
class TokenCounts:
    """One reply's tokens. `input` includes those read from and written to a cache, and `output` the reasoning."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0

    @classmethod
    def of(cls, usage: Any) -> "TokenCounts":
        """Read a reply's `usage`, in either API's words and with the providers' own additions."""
        if not isinstance(usage, dict):
            return cls()
        input_details = usage.get("input_tokens_details") or usage.get("prompt_tokens_details")
        cache_read = _count(input_details, "cached_tokens")
        cache_read = cache_read or _count(usage, "cache_read_input_tokens", "prompt_cache_hit_tokens", "cached_tokens")
        cache_write = _count(input_details, "cache_write_tokens", "cache_creation_tokens")
        cache_write = cache_write or _count(usage, "cache_creation_input_tokens")
        read = _count(usage, "prompt_tokens", "input_tokens")
        # Anthropic counts the cache beside the input, and some gateways pass that on.
        in_anthropics_words = not (input_details or "prompt_tokens" in usage)
        if cache_read + cache_write > read or in_anthropics_words:
            read += cache_read + cache_write

        output_details = usage.get("output_tokens_details") or usage.get("completion_tokens_details")
        reasoning = _count(output_details, "reasoning_tokens", "thinking_tokens") or _count(usage, "reasoning_tokens")
        written = _count(usage, "completion_tokens", "output_tokens")
        # xAI and Gemini count reasoning beside the output. It shows in the total.
        if total := _count(usage, "total_tokens"):
            written = max(written, total - read)
        if reasoning > written:
            written += reasoning
        return cls(read, written, cache_read, cache_write, reasoning)


def _count(counts: Any, *names: str) -> int:
    """The first of these fields that holds a count."""
    if isinstance(counts, dict):
        for name in names:
            value = counts.get(name)
            if value and isinstance(value, int | float) and 0 < value < 2**53:
                return int(value)
    return 0


@dataclass(slots=True)
class Usage:
    calls: int = 0
    failed_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    # None is unknown, and so is any sum that holds it.
    cost: float | None = 0.0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.calls + other.calls,
            self.failed_calls + other.failed_calls,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
        )

    def to_json(self) -> Json:
        return asdict(self)


class UsageReport(BaseModel, defer_build=True):
    # It changes when the server restarts, and with it the counts start again from zero.
    process: str
    usage: Usage
