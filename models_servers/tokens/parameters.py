"""The request parameters that a token engine honours. Any other is refused, never ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from ng_core.jsontext import Json
from ng_core.protocol.apis.bodies import BOOKKEEPING

_WITHOUT_EFFECT = {"model", *BOOKKEEPING}
# Fine at the value that switches them off, which many clients spell out.
_OFF: Json = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "echo": False, "best_of": 1}
_OFF |= {"response_format": {"type": "text"}, "suffix": "", "stream": False}
_MAX_CHOICES = 1024

StopString = Annotated[str, Field(min_length=1, max_length=256)]
TopCount = Annotated[int, Field(ge=0, le=20)]


class Parameters(BaseModel):
    model_config = ConfigDict(defer_build=True, strict=True)

    temperature: Annotated[float, Field(ge=0, le=100)] = 1
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    # 0 and -1 are other servers' ways to say "off".
    top_k: Annotated[int, Field(ge=-1)] = 0
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: Annotated[list[StopString], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = Field(
        default_factory=list, max_length=16
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_rest(cls, request: Json) -> Json:
        for name in request.keys() - cls.model_fields.keys() - _WITHOUT_EFFECT:
            if name not in _OFF or request[name] != _OFF[name]:
                raise ValueError(f"this model can't honour '{name}'")
        return request

    @field_validator("temperature")
    @classmethod
    def _not_tiny(cls, temperature: float) -> float:
        if 0 < temperature < 0.01:  # Engines overflow on these, or raise them without a word.
            raise ValueError("must be 0, for greedy sampling, or at least 0.01")
        return temperature


class Thinking(BaseModel, strict=True, extra="forbid", defer_build=True):
    """The switch of Anthropic's API, which DeepSeek's and GLM's chat APIs have too."""

    type: Literal["enabled", "disabled"]


class NamedSchema(BaseModel, strict=True, defer_build=True):
    json_schema: Json = Field(default_factory=dict, alias="schema")


class ResponseFormat(BaseModel, strict=True, extra="forbid", defer_build=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_a_schema_if_it_says_so(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("a json_schema goes with the type json_schema, and with no other")
        return self


class FunctionName(BaseModel, strict=True, defer_build=True):
    name: str


class NamedChoice(BaseModel, strict=True, defer_build=True):
    type: Literal["function"]
    function: FunctionName


class ChatParameters(Parameters):
    messages: Any
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    response_format: ResponseFormat | None = None
    parallel_tool_calls: bool = True
    thinking: Thinking | None = None

    @property
    def needs_grammar(self) -> bool:
        return self.must_call or self.answer_schema is not None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_tools(self) -> list[Json]:
        """The prompt shows all tools whatever the choice, so that it extends the earlier ones."""
        if isinstance(self.tool_choice, NamedChoice):
            return [tool for tool in self.tools if tool["function"]["name"] == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else self.tools

    @property
    def answer_schema(self) -> Json | None:
        """What a reply that calls no tool must fit."""
        form = self.response_format
        if form is None or form.type == "text":
            return None
        return form.json_schema.json_schema if form.json_schema else {"type": "object"}

    @model_validator(mode="after")
    def _complete(self) -> "ChatParameters":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        if not all(isinstance(tool.get("function"), dict) and tool["function"].get("name") for tool in self.tools):
            raise ValueError("each tool must be a function with a name")
        if self.must_call and not self.callable_tools:
            raise ValueError("tool_choice demands a tool that is not among the tools")
        return self


class CompletionParameters(Parameters):
    prompt: str | list[int] | list[str] | list[list[int]]
    suffix: str = ""
    logprobs: TopCount | None = None
    echo: bool = False
    # Not OpenAI's: those of a prompt of ids, as an episode has them.
    pictures: list[Json] = Field(default_factory=list)
    max_tokens: Annotated[int, Field(ge=0)] | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)  # type: ignore[list-item, arg-type]

    @model_validator(mode="after")
    def _complete(self) -> "CompletionParameters":
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens must be at least 1, unless there is an echo")
        if self.pictures and (len(self.prompts) > 1 or isinstance(self.prompts[0], str)):
            raise ValueError("pictures go with one prompt of token ids")
        if self.echo and self.suffix:
            raise ValueError("echo does not work with a suffix")
        if len(self.prompts) * self.n > _MAX_CHOICES:
            raise ValueError(f"prompts times n must be at most {_MAX_CHOICES}")
        return self
