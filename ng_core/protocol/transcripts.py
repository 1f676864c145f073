"""What a trainer asks of a model server about tokens that it has not sampled. No I/O."""

from pydantic import BaseModel, Field, PositiveInt

from ng_core.jsontext import Json


class Transcript(BaseModel, defer_build=True):
    """A finished chat, in the form of Chat Completions."""

    messages: list[Json]
    tools: list[Json] = Field(default_factory=list)
    # The places of the assistant's messages that carry loss, in order.
    trained: list[int]
    max_sequence_tokens: PositiveInt | None = None


class Vocabulary(BaseModel, defer_build=True):
    """Two models have the same digest if each id means the same to both."""

    size: int
    digest: str
