"""What an endpoint's reply must hold to be usable. Anything less is retried, never scored."""

from typing import Literal

from pydantic import Field, model_validator

from ng_core.jsontext import Json
from ng_core.wire import Body, OutputItem


class _Item(OutputItem):
    @model_validator(mode="after")
    def _is_whole(self) -> "_Item":
        if self.type == "function_call" and None in (self.call_id, self.name, self.arguments):
            raise ValueError("a function_call needs call_id, name and arguments")
        if self.type == "message" and None in (self.role, self.content):
            raise ValueError("a message needs role and content")
        return self


class ResponsesReply(Body):
    output: list[_Item]
    # A reply that failed or is still running must not be scored as an empty answer.
    status: Literal["completed", "incomplete"] | None = None
    error: None = None
    usage: Json | None = None
    incomplete_details: Json | None = None


class _Function(Body):
    name: str


class _ToolCall(Body):
    function: _Function


class _Message(Body):
    content: str | list[Json] | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Body):
    message: _Message
    finish_reason: str | None = None

    @model_validator(mode="after")
    def _has_finished(self) -> "_Choice":
        if self.finish_reason in ("abort", "error"):
            raise ValueError(f"the generation ended with '{self.finish_reason}'")
        return self


class ChatReply(Body):
    choices: list[_Choice] = Field(min_length=1)


class _Text(Body):
    text: str


class CompletionReply(Body):
    choices: list[_Text] = Field(min_length=1)
