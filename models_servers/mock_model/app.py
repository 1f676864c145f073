"""Scripted replies, for testing environments and agents without a model."""

import asyncio
import contextlib
from typing import Annotated, Any

from pydantic import Field, model_validator

from models_servers.server import Caller, ModelConfig, ModelServer
from models_servers.usage import Prices
from ng_core.config.schema import Operational, Section
from ng_core.jsontext import Json, as_text, loads
from ng_core.protocol.apis.bodies import chat_choice, completion
from ng_core.protocol.errors import MeshError
from ng_core.protocol.wire import Body, check, text_of


class ScriptedCall(Section):
    name: str
    # Text is sent as it is, so that it can be broken JSON.
    arguments: Json | str = Field(default_factory=dict)


class Reply(Section):
    """One turn. Bare text stands for `{text: ...}`."""

    text: str = ""
    echo: bool = Field(default=False, description="Repeat the last message or tool result.")
    tool_calls: list[ScriptedCall] = Field(default_factory=list)
    error: str | None = Field(default=None, description="Fail with this error type, such as context_length_exceeded.")

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"text": value}


class Script(Section):
    when: str = Field(description="Text that the first user message contains.")
    replies: list[Reply] = Field(min_length=1)


class MockConfig(ModelConfig):
    model_name: str = "mock"
    prices: Annotated[Prices | None, Operational] = Prices(input=0, output=0)
    replies: list[Reply] = Field(default=[Reply(echo=True)], min_length=1)
    scripts: list[Script] = Field(default_factory=list)
    delay: Annotated[float, Field(ge=0), Operational] = 0


class Choices(Body):
    n: int = Field(default=1, ge=1, le=128)


class MockModel(ModelServer):
    """The turn is read off the conversation, so any number of rollouts can follow a script at once."""

    config: MockConfig

    async def chat(self, request: Json, caller: Caller) -> Json:
        roles = [message["role"] for message in request["messages"]]
        texts = [text_of(message.get("content")) for message in request["messages"]]
        prompt = texts[roles.index("user")] if "user" in roles else ""
        replies = next((script.replies for script in self.config.scripts if script.when in prompt), self.config.replies)
        reply = replies[min(_own_turns(request["messages"], replies[0]), len(replies) - 1)]
        if self.config.delay:
            await asyncio.sleep(self.config.delay)
        if reply.error:
            raise MeshError(reply.error, f"scripted error: {reply.error}", status=400)

        text = texts[-1] if reply.echo and texts else reply.text
        calls = [(call.name, as_text(call.arguments)) for call in reply.tool_calls]
        # A word counts as a token.
        words, limit = text.split(), request.get("max_completion_tokens") or request.get("max_tokens")
        if cut := isinstance(limit, int) and len(words) > limit:
            words, text, calls = words[:limit], " ".join(words[:limit]), []
        read = sum(len(text.split()) for text in texts)
        choices = [chat_choice(index, text, calls, cut) for index in range(check(Choices, request).n)]
        written = len(choices) * (len(words) + len(calls))
        return completion(caller.response_id, self.config.model_name, choices, read, written)


def _own_turns(messages: list[Json], first: Reply) -> int:
    """The assistant's messages from the script's first reply on. Any before that are examples in the prompt."""
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for count, index in enumerate(turns):
        text = text_of(messages[index - 1].get("content")) if first.echo else first.text
        if _repeats(messages[index], text, first.tool_calls):
            return len(turns) - count
    return 0


def _repeats(message: Json, text: str, calls: list[ScriptedCall]) -> bool:
    """Whether it is the scripted reply, even if that was cut or an agent has tidied it."""
    sent = [call.get("function") for call in message.get("tool_calls") or ()]
    if sent:
        found = [(call.get("name"), _parsed(call.get("arguments"))) for call in sent if isinstance(call, dict)]
        return any((call.name, _parsed(call.arguments)) in found for call in calls)
    words = text_of(message.get("content")).split()
    return words == text.split()[: len(words) or None]


def _parsed(arguments: Any) -> Any:
    """Agents rewrite arguments that are broken or empty, so those count as none."""
    with contextlib.suppress(ValueError):
        parsed = loads(as_text(arguments))
        return parsed if isinstance(parsed, dict) and "_raw" not in parsed else {}
    return {}
