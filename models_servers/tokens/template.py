"""Messages to token ids through a model's chat template, without ever re-tokenizing what it sampled."""

import contextlib
import hashlib
import json
import logging
import re
import secrets
from typing import Any

from models_servers.tokens.parsing import Parser, ToolFormat, Turn, as_call
from ng_core.jsontext import Json, loads
from ng_core.protocol.errors import bad_request
from ng_core.protocol.wire import text_of

logger = logging.getLogger(__name__)
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}},
}
_PROBE_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "probe_call", "arguments": {"a": 1}}}
_TOOL_GUIDE = (
    "You can call these tools:\n{tools}\n"
    'To call one, write <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call>'
)
_canonical = json.JSONEncoder(sort_keys=True, check_circular=False).encode
_SURROGATE = re.compile("[\ud800-\udfff]")


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, end_tokens: frozenset[int], options: Json, tool_format: ToolFormat | None
    ) -> None:
        self.tokenizer, self._options = tokenizer, options
        self._end_texts = {id: self.decode([id]) for id in end_tokens}
        self._mark = f"mark{secrets.token_hex(12)}"
        self._warned = False
        self._shows_tools = "probe_tool" in self._probe([])
        # A tokenizer may say how to parse its model's replies, in which case transformers does it.
        self.parses_itself = not tool_format and bool(getattr(tokenizer, "response_template", None))
        self.tool_format = tool_format or self._detect_tool_format()
        # Llama 3.1's template raises on a turn with two calls, so the conversation could not go on after one.
        self.takes_one_call = self._shows_tools and not self._probe([_calling(2)])

    def encode(self, text: str, *, plain_prompt: bool = False) -> list[int]:
        # A tokenizer takes only valid Unicode. A chat template writes its own special tokens.
        return list(
            self.tokenizer.encode(_SURROGATE.sub("\ufffd", text), add_special_tokens=plain_prompt, verbose=False)
        )

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def render(self, messages: list[Json], tools: list[Json]) -> str:
        if not self.tokenizer.chat_template:
            raise bad_request("this model has no chat template, so it serves /v1/completions only")
        if tools and not (self.tool_format or self.parses_itself):
            raise bad_request("this model's way of writing tool calls is not known; set its tool_format")
        for message in messages:
            if isinstance(message.get("content"), list) and any(p.get("type") != "text" for p in message["content"]):
                raise bad_request("this model takes text only; images need openai_model")
        try:
            messages = [_for_template(message) for message in messages]
            return (
                self._apply(messages, tools) if self._shows_tools else self._apply(self._as_text(messages, tools), [])
            )
        except Exception as error:  # Templates raise what they like.
            raise bad_request(f"the model's chat template refused the messages: {error}") from None

    def continuation(
        self, whole: str, messages: list[Json], tools: list[Json], turn: int, sampled: list[int]
    ) -> list[int] | None:
        """The ids to put after `sampled`, the reply that is `messages[turn]`, to reach the end of the `whole` text.

        None if the template does not let us tell, and the prompt must be made afresh.
        """
        # Earlier turns are costly to render again, and are left out if the text ends alike without them.
        first = next((at for at in range(turn) if messages[at]["role"] == "assistant"), turn)
        after = self._after_reply(messages[:first], messages[turn + 1 :], tools)
        if first < turn and not (after.lstrip().startswith((*self._end_texts.values(),)) and whole.endswith(after)):
            after = self._after_reply(messages[:turn], messages[turn + 1 :], tools)
        ends = [text for text in self._end_texts.values() if after.lstrip().startswith(text)]
        rest = after.partition(max(ends, key=len))[2] if ends else after
        if not (after and whole.endswith(rest)):
            return None
        # Some templates write a tool's result from the turn that called it, which the marked copy lacks.
        if any(text in whole and text not in after for text in _texts(messages[turn + 1 :])):
            return None
        last = self._end_texts.get(sampled[-1])
        if ends and last and (last in ends or whole.endswith(last + rest)):
            # With the end token in front, a tokenizer does not take `rest` for the start of a text.
            return self.encode(last + rest)[1:]
        # A stop string or a length cut may have left white space of the end-of-turn text already sampled.
        ending = after[: len(after) - len(after.lstrip())]
        tail = self.decode(sampled[-len(ending) :]) if ending else ""
        return self.encode(after[max(n for n in range(len(ending) + 1) if tail.endswith(ending[:n])) :])

    def parser(self, prompt: list[int], tools: list[Json]) -> Parser:
        return Parser(self.tool_format, tools, thinking=self.decode(prompt[-8:]).rstrip().endswith("<think>"))

    def parse(self, text: str, prompt: list[int], tools: list[Json]) -> Turn:
        if not self.parses_itself:
            return self.parser(prompt, tools).parse(text)
        try:
            message = self.tokenizer.parse_response(text, prefix=self.decode(prompt[-64:]), tools=tools or None)
            calls = [as_call(call["function"]) for call in message.get("tool_calls") or ()]
        except Exception:  # A malformed call is the model's mistake, and stays text.
            return Turn("", text)
        if calls and not tools:
            return Turn("", text)
        reasoning = message.get("reasoning_content") or message.get("thinking") or ""
        return Turn(reasoning, text_of(message.get("content")), [call for call in calls if call])

    def _after_reply(self, before: list[Json], later: list[Json], tools: list[Json]) -> str:
        with contextlib.suppress(Exception):
            marked = self.render([*before, {"role": "assistant", "content": self._mark}, *later], tools)
            return marked.partition(self._mark)[2]
        return ""

    def _apply(self, messages: list[Json], tools: list[Json]) -> str:
        options = self._options | {"tools": tools or None, "add_generation_prompt": True, "tokenize": False}
        return str(self.tokenizer.apply_chat_template(messages, **options))

    def _probe(self, more: list[Json]) -> str:
        with contextlib.suppress(Exception):
            return self._apply([{"role": "user", "content": self._mark}, *more], [_PROBE_TOOL])
        return ""

    def _detect_tool_format(self) -> ToolFormat | None:
        """See how the template writes a call."""
        if not self._shows_tools:
            return "hermes"
        written = self._probe([_calling(1)]).partition(self._mark)[2]
        signs: dict[ToolFormat, str] = {"qwen_xml": "<function=", "hermes": "<tool_call>", "llama3": '"parameters"'}
        return next((name for name, sign in signs.items() if sign in written), None)

    def _as_text(self, messages: list[Json], tools: list[Json]) -> list[Json]:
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


def _texts(messages: list[Json]) -> list[str]:
    return [text_of(message.get("content")).strip() for message in messages]


def _calling(count: int) -> Json:
    return {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL] * count}


def digests(messages: list[Json], start: bytes) -> list[bytes]:
    """For each message, a digest of the conversation through it: roles, text and parsed tool arguments.

    Call ids, reasoning and the white space around a reply are left out, because clients rewrite them.
    """
    found = []
    for message in map(_for_template, messages):
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
        text = message["content"].strip() if message["role"] == "assistant" else message["content"]
        start = hashlib.sha256(start + _canonical([message["role"], text, calls]).encode()).digest()
        found.append(start)
    return found


def _for_template(message: Json) -> Json:
    """Templates expect text as a string, and a call's arguments as an object."""
    role = "system" if message["role"] == "developer" else message["role"]
    prepared = {name: value for name, value in message.items() if value is not None}
    prepared |= {"role": role, "content": text_of(message.get("content"))}
    if calls := prepared.pop("tool_calls", None):
        prepared["tool_calls"] = [call | {"function": _with_parsed_arguments(call["function"])} for call in calls]
    return prepared


def _with_parsed_arguments(function: Json) -> Json:
    arguments: Any = function.get("arguments") or {}
    with contextlib.suppress(ValueError, TypeError):
        arguments = loads(arguments)
    return {"name": function["name"], "arguments": arguments}
