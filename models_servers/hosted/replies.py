"""What an endpoint's reply must hold to be usable. Anything less is retried, never scored."""

from typing import Annotated, Literal

from pydantic import Field, StrictFloat, ValidationInfo, model_validator

from ng_core.jsontext import Json
from ng_core.protocol.apis.endings import Ending, announces_calls, ending_of, reports_bad_call
from ng_core.protocol.body import Body
from ng_core.protocol.responses import OutputItem
from ng_core.protocol.usage import TokenCounts


class Filtered(Exception):
    """The provider's filter ended the reply. It is no ValueError, since asking again would select among samples."""


def _check_ending(reason: object) -> Ending:
    ending = ending_of(reason)
    if ending is None:
        raise ValueError(f"it ended with {str(reason)[:80]!r}, which is not known to be the model's doing")
    if ending is Ending.FILTERED:
        raise Filtered(str(reason)[:80])
    return ending


def has_used_up_limit(request: Json, usage: Json | None) -> bool:
    """Whether a response is as long as its request allows. Some servers don't say that they have cut it."""
    written = (usage or {}).get("output_tokens")
    limit = request.get("max_output_tokens")
    return bool(isinstance(written, int) and limit and written >= limit)


class _Finished(Body):
    """One choice of a completion."""

    finish_reason: str | None = None
    # The word of the provider behind OpenRouter.
    native_finish_reason: str | None = None

    def is_empty(self) -> bool:
        raise NotImplementedError

    def has_text_field(self) -> bool:
        return True

    def check_was_sampled(self, usage: Json | None) -> None:
        """An empty reply needs some sign that the model has written it."""
        if not self.is_empty() or self._is_bad_call() or ending_of(self.finish_reason) is Ending.CUT:
            return
        if announces_calls(self.finish_reason):
            raise ValueError(f"it ended with '{self.finish_reason}', but has no call")
        counts = TokenCounts.of(usage)
        # Not every provider counts the token that ends a reply.
        may_have_read_prompt = not usage or counts.input > 0
        if not (counts.output or (self.has_text_field() and may_have_read_prompt)):
            raise ValueError("it is empty, and no token was sampled")

    def _is_bad_call(self) -> bool:
        return reports_bad_call(self.finish_reason) or reports_bad_call(self.native_finish_reason)

    @model_validator(mode="after")
    def _has_finished(self) -> "_Finished":
        if self._is_bad_call():  # OpenRouter calls this an `error`.
            return self
        if self.native_finish_reason and ending_of(self.finish_reason) is not Ending.FILTERED:
            _check_ending(self.native_finish_reason)
        # Small servers leave the field out. Null is the API's word for a reply that is not finished.
        if "finish_reason" in self.model_fields_set or self.is_empty():
            _check_ending(self.finish_reason)
        return self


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
            kind = part.get("type")
            if not isinstance(kind, str) and self.type == "message":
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

    @model_validator(mode="after")
    def _has_finished(self, info: ValidationInfo) -> "ResponsesReply":
        """The context is the request."""
        reason = (self.incomplete_details or {}).get("reason")
        if reason and _check_ending(reason) is not Ending.CUT:
            raise ValueError(f"it is incomplete, but for the reason '{reason}'")
        if not (self.status or self.output):
            raise ValueError("it has neither a status nor any output")
        if reason or has_used_up_limit(info.context or {}, self.usage):
            return self
        if self.status == "incomplete":
            raise ValueError("it is incomplete, and gives no reason")
        if not (self.output or TokenCounts.of(self.usage).output):
            raise ValueError("it has no output, and no token was sampled")
        return self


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
    function_call: Json | None = None


class _Choice(_Finished):
    # A filtered choice may have none.
    message: _Message | None = None
    logprobs: Json | None = None

    def is_empty(self) -> bool:
        message = self.message or _Message()
        return not (message.content or message.refusal or message.tool_calls or message.function_call)

    def has_text_field(self) -> bool:
        message = self.message or _Message()
        return message.content is not None or bool(message.reasoning_content or message.reasoning)

    @model_validator(mode="after")
    def _has_a_message(self) -> "_Choice":
        if self.message is None:
            raise ValueError("a choice needs a message")
        return self


class ChatReply(Body):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None

    @model_validator(mode="after")
    def _was_sampled(self) -> "ChatReply":
        for choice in self.choices:
            choice.check_was_sampled(self.usage.model_dump(exclude_none=True) if self.usage else None)
        return self


_BLOCK_FIELDS: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "thinking": {"thinking": str, "signature": str},
    "tool_use": {"id": str, "name": str, "input": dict},
}


class _Block(Body):
    type: str

    @model_validator(mode="after")
    def _is_whole(self) -> "_Block":
        for name, kind in _BLOCK_FIELDS.get(self.type, {}).items():
            if not isinstance(getattr(self, name, None), kind):
                raise ValueError(f"a block of type {self.type} needs {name}")
        return self


class MessagesReply(Body):
    content: list[_Block]
    stop_reason: str | None
    usage: Json

    @model_validator(mode="after")
    def _has_finished(self) -> "MessagesReply":
        if _check_ending(self.stop_reason) is Ending.CUT:
            return self
        if announces_calls(self.stop_reason) and not any(block.type == "tool_use" for block in self.content):
            raise ValueError(f"it ended with '{self.stop_reason}', but has no call")
        if not (self.content or TokenCounts.of(self.usage).output):
            raise ValueError("it is empty, and no token was sampled")
        return self


class _ListedModel(Body):
    id: str


class ModelsReply(Body):
    data: list[_ListedModel]


class _Text(_Finished):
    text: str

    def is_empty(self) -> bool:
        return not self.text


class CompletionReply(Body):
    choices: list[_Text] = Field(min_length=1)
    usage: Json | None = None

    @model_validator(mode="after")
    def _was_sampled(self) -> "CompletionReply":
        for choice in self.choices:
            choice.check_was_sampled(self.usage)
        return self
