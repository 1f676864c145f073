"""Between messages and tokens: a model's chat template on the way in, tool calls and thinking on the way out."""

import json
import logging
import re
from dataclasses import dataclass
from typing import Any

from ng_core.errors import bad_request
from ng_core.jsontext import Json, loads
from ng_core.wire import text_of

logger = logging.getLogger(__name__)
_PROBE = {"type": "function", "function": {"name": "probe_tool", "description": "", "parameters": {}}}
_TOOL_GUIDE = (
    "You can call these tools:\n{tools}\n"
    'To call one, write <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call>'
)
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Turn:
    text: str
    reasoning: str
    # Each call's name, and its arguments as JSON text.
    calls: list[tuple[str, str]]


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._shows_tools = "probe_tool" in self._render([{"role": "user", "content": "?"}], [_PROBE])
        self._warned = False

    def encode(self, messages: list[Json], tools: list[Json]) -> list[int]:
        for message in messages:
            if isinstance(message.get("content"), list) and any(p.get("type") != "text" for p in message["content"]):
                raise bad_request("this model takes text only")
        try:
            messages = [_for_template(message) for message in messages]
            if not self._shows_tools:
                messages, tools = self._tools_as_text(messages, tools), []
            text = self._render(messages, tools)
        except Exception as error:  # Templates raise what they like.
            raise bad_request(f"the model's chat template refused the messages: {error}") from None
        # A tokenizer takes only valid Unicode.
        return list(self.tokenizer.encode(_SURROGATE.sub("\ufffd", text), add_special_tokens=False))

    def decode(self, ids: list[int], *, with_tools: bool) -> Turn:
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        reasoning, _, text = text.rpartition("</think>")
        reasoning, calls = reasoning.replace("<think>", "", 1).strip(), []
        if with_tools:
            text, *blocks = text.split("<tool_call>")
            for block in blocks:
                inner, closer, after = block.partition("</tool_call>")
                if call := _parse_call(inner):
                    calls.append(call)
                    text += after
                else:
                    text += f"<tool_call>{inner}{closer}{after}"
        return Turn(text.strip() if reasoning or calls else text, reasoning, calls)

    def _render(self, messages: list[Json], tools: list[Json]) -> str:
        options = {"tools": tools or None, "add_generation_prompt": True, "tokenize": False}
        return str(self.tokenizer.apply_chat_template(messages, **options))

    def _tools_as_text(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """For a template that would drop tools, calls and results without a word."""
        written = []
        for message in messages:
            role, content = message["role"], message["content"]
            if role == "tool":
                role, content = "user", f"<tool_response>{content}</tool_response>"
            for call in message.get("tool_calls") or ():
                content += f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>"
            written.append({"role": role, "content": content})
        if not tools:
            return written
        if not self._warned:
            self._warned = True
            logger.warning("this model's chat template ignores tools, so they are described in the system prompt")
        guide = _TOOL_GUIDE.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
        if written[0]["role"] == "system":
            guide = f"{written.pop(0)['content']}\n\n{guide}"
        return [{"role": "system", "content": guide}, *written]


def _for_template(message: Json) -> Json:
    """Templates expect text as a string, and a call's arguments as an object."""
    role = "system" if message["role"] == "developer" else message["role"]
    prepared = message | {"role": role, "content": text_of(message.get("content"))}
    if calls := message.get("tool_calls"):
        prepared["tool_calls"] = [call | {"function": _with_parsed_arguments(call["function"])} for call in calls]
    return prepared


def _with_parsed_arguments(function: Json) -> Json:
    try:
        return function | {"arguments": loads(function["arguments"])}
    except (ValueError, TypeError):
        return function


def _parse_call(text: str) -> tuple[str, str] | None:
    try:
        call = loads(text)
    except ValueError:
        return None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", {})
    return call["name"], arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
