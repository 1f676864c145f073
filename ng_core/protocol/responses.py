"""OpenAI's Responses API, as NeMo Gym uses it.

Servers check a body against these models once and pass on the parsed dict, so nothing is copied or lost.
"""

from itertools import dropwhile, takewhile
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from ng_core.jsontext import Json
from ng_core.protocol.body import Body
from ng_core.protocol.errors import did_you_mean

# Fields that a conversation adds to its response, if there is something to tell.
ENDED_BY_ENVIRONMENT = "ended_by_environment"
CONSULTATIONS = "environment_consultations"
STARTING_STATE = "environment_starting_state"


def without_nulls(params: Json) -> Json:
    """NeMo Gym writes unset parameters as nulls, which some endpoints refuse."""
    return {name: value for name, value in params.items() if value is not None}


def last_tagged_answer(text: str) -> str | None:
    """What the last `<answer>` tags hold."""
    _, opened, answer = text.rpartition("</answer>")[0].rpartition("<answer>")
    return answer.strip() if opened else None


def as_items(input: str | list[Json]) -> list[Json]:
    """A request's input as a list."""
    return [{"role": "user", "content": input}] if isinstance(input, str) else input


def text_of(content: Any) -> str:
    """The text of a message's content, which is a string or a list of parts."""
    if isinstance(content, list):
        return "".join(str(part.get("text") or part.get("refusal") or "") for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


_ITEM_FIELDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


class ResponsesParams(BaseModel):
    """The parameters of a Responses request, all optional. An unknown one is refused."""

    model_config = ConfigDict(defer_build=True, strict=True)

    input: Any = None
    model: str | None = None
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_logprobs: int | None = None
    # These three are not OpenAI's. They are for our own engines and for endpoints that speak Chat Completions.
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    max_tool_calls: int | None = None
    reasoning: Json | None = None
    text: Json | None = None
    metadata: Json | None = None
    # Codex sends its own ids in this.
    client_metadata: Json | None = None
    include: list[str] | None = None
    stream: bool | None = None
    store: bool | None = None
    background: bool | None = None
    truncation: str | None = None
    user: str | None = None
    service_tier: str | None = None
    previous_response_id: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Any = None
    context_management: Any = None
    conversation: Any = None
    moderation: Any = None
    prompt: Any = None
    stream_options: Json | None = None
    access_programs: Any = None
    background_options: Any = None
    image: Any = None
    storage_routing: Any = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, params: Any) -> Any:
        if isinstance(params, dict) and not params.keys() <= _PARAMETERS:
            for name, value in params.items():
                if name not in _PARAMETERS and value is not None:
                    hint = did_you_mean("max_output_tokens" if name == "max_tokens" else str(name), _PARAMETERS)
                    raise ValueError(f"unknown parameter '{name}'{hint}")
        return params

    @field_validator("input")
    @classmethod
    def _check_items(cls, items: Any) -> Any:
        if isinstance(items, str):
            return items
        if not isinstance(items, list):
            raise ValueError("must be a string or a list of items")
        for index, item in enumerate(items):
            kind = (item.get("type") or "message") if isinstance(item, dict) else None
            if not isinstance(kind, str):
                raise ValueError(f"item {index} must be an object, such as a message with 'role' and 'content'")
            for name in _ITEM_FIELDS.get(kind, ()):
                if not isinstance(item.get(name), (str, list) if name in ("content", "output") else str):
                    raise ValueError(f"item {index} is a {kind} and needs '{name}' as text")
        return items

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[Json] | None) -> list[Json] | None:
        for index, tool in enumerate(tools or ()):
            if "type" not in tool or (tool["type"] == "function" and not isinstance(tool.get("name"), str)):
                raise ValueError(f"tool {index} needs 'type' and 'name' at its top level, as in the Responses API")
        return tools


_PARAMETERS = frozenset(ResponsesParams.model_fields)


class ResponsesRequest(ResponsesParams):
    """A Responses request."""

    input: Any


class OutputItem(Body):
    """One step of a response: a `message`, `function_call`, `function_call_output` or `reasoning`."""

    type: str = "message"
    role: str | None = None
    content: str | list[Json] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Any = None

    @property
    def text(self) -> str:
        """A message's content as text."""
        return text_of(self.content)

    @property
    def is_environments_message(self) -> bool:
        return self.type == "message" and self.role not in ("assistant", None)


class Response(Body):
    """Everything that the model said, and that the tools and the environment answered, in one rollout, in order."""

    output: list[OutputItem]
    status: str | None = None

    @property
    def output_text(self) -> str:
        """All of the model's messages, joined, as in OpenAI's client."""
        messages = (item for item in self.output if item.type == "message" and not item.is_environments_message)
        return "".join(item.text for item in messages)

    @property
    def final_text(self) -> str:
        """The model's last message, or "" if it wrote none. In a conversation, only its last turn counts."""
        backwards = dropwhile(lambda item: item.is_environments_message, reversed(self.output))
        last_turn = takewhile(lambda item: not item.is_environments_message, backwards)
        return next((item.text for item in last_turn if item.type == "message"), "")

    @property
    def is_cut(self) -> bool:
        """Whether a limit stopped the model before it had finished: within a reply, or when it was its turn."""
        if self.status == "incomplete":
            return True
        if not self.output or (self.model_extra or {}).get(ENDED_BY_ENVIRONMENT):
            return False
        last = self.output[-1]
        return last.type in ("function_call", "function_call_output") or last.is_environments_message

    @property
    def tool_calls(self) -> list[OutputItem]:
        """The calls that the model made, those that were refused included."""
        return [item for item in self.output if item.type == "function_call"]
