"""What an endpoint's reply must hold to be usable. Anything less is retried, never scored."""

from typing import Annotated, Literal

from pydantic import Field, StrictFloat, model_validator

from ng_core.jsontext import Json
from ng_core.protocol.wire import Body, OutputItem


class _Usage(Body):
    prompt_tokens: StrictFloat | None = None
    completion_tokens: StrictFloat | None = None
    prompt_tokens_details: Json | None = None
    completion_tokens_details: Json | None = None


class _Item(OutputItem):
    type: str = Field(default="message", min_length=1)
    summary: list[Json] | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "_Item":
        if self.type == "function_call" and None in (self.call_id, self.name, self.arguments):
            raise ValueError("a function_call needs call_id, name and arguments")
        if self.type == "message" and None in (self.role, self.content):
            raise ValueError("a message needs role and content")
        for part in [*(self.summary or ()), *(self.content if isinstance(self.content, list) else ())]:
            if not isinstance(kind := part.get("type"), str) and self.type == "message":
                raise ValueError("a part of a message needs a type")
            if kind in ("output_text", "summary_text") and not isinstance(part.get("text"), str):
                raise ValueError(f"a part of type {kind} needs text")
        return self


class ResponsesReply(Body):
    output: list[_Item]
    # A reply that failed or is still running must not be scored as an empty answer.
    status: Literal["completed", "incomplete"] | None = None
    error: None = None
    created_at: Annotated[StrictFloat, Field(allow_inf_nan=False)] | None = None
    usage: Json | None = None
    incomplete_details: Json | None = None


class _Function(Body):
    name: str


class _ToolCall(Body):
    function: _Function


class _Message(Body):
    content: str | list[Json] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Body):
    message: _Message
    finish_reason: str | None = None
    logprobs: Json | None = None

    @model_validator(mode="after")
    def _has_finished(self) -> "_Choice":
        if self.finish_reason in ("abort", "error"):
            raise ValueError(f"the generation ended with '{self.finish_reason}'")
        return self


class ChatReply(Body):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class _ListedModel(Body):
    id: str


class ModelsReply(Body):
    data: list[_ListedModel]


class _Text(Body):
    text: str


class CompletionReply(Body):
    choices: list[_Text] = Field(min_length=1)
