"""How a user's report names the completion that it is about, and what a model server has kept of that. No I/O."""

from typing import Annotated

from pydantic import Field, model_validator

from ng_core.protocol.episode import Exchange, Record
from ng_core.protocol.errors import MeshError, bad_request


class CompletionName(Record):
    """A completion's `id`, or its `prompt`, `completion` and any `suffix` as text."""

    id: Annotated[str, Field(pattern=r"^[!-~]{1,200}$")] | None = None
    choice: Annotated[int, Field(ge=0, lt=2**31, strict=True)] | None = None
    prompt: str | None = None
    suffix: str | None = None
    completion: str | None = None

    @model_validator(mode="after")
    def _names_one(self) -> "CompletionName":
        if self.id is None and (self.prompt is None or self.completion is None):
            raise ValueError("give the completion's 'id', or else its 'prompt' and 'completion'")
        return self


def choice_needed(id: str, choices: int) -> MeshError:
    return bad_request(f"'{id}' has {choices} choices; say with 'choice' which one is meant")


class KeptCompletion(Record):
    """The tokens, the model whose tokens they are, and the same as text for people to read."""

    exchange: Exchange
    model_name: str
    # How many the reply had.
    choices: int = 1
    prompt: str
    completion: str
