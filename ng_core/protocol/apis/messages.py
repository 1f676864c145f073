"""The bodies of Anthropic's Messages API, and what both directions of its translation share. No I/O."""

import contextlib
from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictInt

from ng_core.jsontext import Json, loads
from ng_core.protocol.body import Body
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError

# On a chat message: the blocks that it was made from. Claude refuses a turn that comes back without its thoughts.
CONTENT_BLOCKS = "anthropic_content"

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class Thinking(Body):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]


class CountTokensRequest(Body):
    """What the model would be asked."""

    messages: list[InputMessage] = Field(min_length=1)
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: Json | None = None
    thinking: Thinking | None = None
    output_config: Json | None = None


class MessagesRequest(CountTokensRequest):
    """A Messages request."""

    max_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    stream: StrictBool | None = None


class Message(Body):
    """The reply to a Messages request."""

    content: list[Json]
    stop_reason: str | None
    usage: Json


class TokenCount(Body):
    input_tokens: int


class ThreadRefusal(MeshError):
    """The SDK's tool runner asks for a thread by default. At this error it goes on without one."""

    def __init__(self) -> None:
        super().__init__(ErrorType.INVALID_REQUEST, "'thread' is not supported; send all messages with each request")

    def to_json(self) -> Json:
        return super().to_json() | {"details": {"error_code": "thread_unsupported_request"}}


def tool_use_block(call: Json) -> Json:
    """A chat message's tool call. The API has no form for arguments that are no object, so those go under `_raw`."""
    arguments = call["function"].get("arguments") or {}
    parsed = arguments
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            parsed = loads(arguments)
    given = parsed if isinstance(parsed, dict) else {"_raw": arguments}
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": given}


def error_reply(status: int, detail: Json) -> Json:
    """One of our errors as Anthropic's clients read it. Our own type becomes its `code`."""
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    error = detail | {"type": kind, "code": detail["type"]}
    if detail["type"] == ErrorType.CONTEXT_LENGTH_EXCEEDED:
        # Clients know a full context by these words alone.
        error["message"] = f"prompt is too long: {detail['message']}"
    return {"type": "error", "error": error}
