"""Turns a row of supervised data into transcripts: one for a chat, and two for a preference pair."""

import re
from itertools import takewhile
from pathlib import Path
from typing import Any

from ng_core.datasets.columns import Columns, MissingColumn
from ng_core.datasets.media import attach_pictures
from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.sharegpt import as_messages, is_sharegpt
from ng_core.datasets.tasks import ANSWER_COLUMNS, MESSAGES_AS_TEXT, PARAMS, ROLES, decoded, is_blank, response_part
from ng_core.jsontext import Json, as_text
from ng_core.protocol.errors import did_you_mean
from ng_core.protocol.responses import text_of, without_nulls

_PROMPT_COLUMNS = ("messages", "conversations", "prompt", "question", "problem", "query", "instruction")
_REPLY_COLUMNS = ("completion", "response", "output", *ANSWER_COLUMNS)
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_COLUMN = re.compile(r"(video|audio)s?", re.IGNORECASE)
_ONLY_TEXT = "supervised data can hold only text and pictures"


def read_chat(row: Json, options: DatasetOptions, max_nesting: int, folder: Path | None = None) -> Json:
    """A row is a whole conversation, or a prompt with its reply, of which only the reply is learnt."""
    reading = _Reading(row, options, max_nesting, folder)
    prompt = reading.prompt()
    if prompt is None:
        raise reading.missing("prompt", "prompt_column", _PROMPT_COLUMNS)
    if not options.answer_column and any(message.get("role") == "assistant" for message in prompt):
        # An expected answer beside a conversation is not its next reply.
        reply = None if prompt[-1].get("role") == "assistant" else reading.messages(_REPLY_COLUMNS[:3], "assistant")
    elif options.answer_column:
        reading.columns.require(options.answer_column, "answer_column")
        reply = reading.messages((options.answer_column,), "assistant") or []
    elif (reply := reading.messages(_REPLY_COLUMNS, "assistant")) is None:
        raise reading.missing("reply of the assistant", "answer_column", _REPLY_COLUMNS[:5])
    context, learnt = ([], prompt) if reply is None else (prompt, reply)
    return {"transcripts": [reading.transcript(context, learnt)]}


def read_pair(row: Json, options: DatasetOptions, max_nesting: int, folder: Path | None = None) -> Json:
    """The chosen transcript comes first."""
    reading = _Reading(row, options, max_nesting, folder)
    chosen = reading.messages(("chosen",), "assistant")
    rejected = reading.messages(("rejected",), "assistant")
    if chosen is None or rejected is None:
        raise MissingColumn(f"a preference pair needs `chosen` and `rejected`, and the columns are {reading.names}")
    if chosen == rejected:
        raise ValueError("`chosen` and `rejected` are the same")
    prompt = reading.prompt()
    if chosen[0].get("role") != "assistant":
        # Each is a whole conversation, and the prompt is what they share.
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(chosen, rejected, strict=False))))
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    if not prompt:
        raise ValueError("the pair has no prompt, and its two conversations do not begin alike")
    return {"transcripts": [reading.transcript(prompt, reply) for reply in (chosen, rejected)]}


class _Reading:
    def __init__(self, row: Json, options: DatasetOptions, max_nesting: int, folder: Path | None) -> None:
        self._folder = folder
        self._row = row
        self._options = options
        self._max_nesting = max_nesting
        self.columns = Columns(row)
        self.names = ", ".join(row)[:200]
        if PARAMS in row and "reward" in row:
            raise MissingColumn("these are scored rollouts, good and bad alike; choose among them with ng_export")
        for name, value in row.items():
            if _MEDIA_COLUMN.fullmatch(name) and value:
                raise ValueError(f"the row has '{name}', and {_ONLY_TEXT}")

    def missing(self, what: str, setting: str, usual: tuple[str, ...]) -> MissingColumn:
        if empty := next((name for name in usual if name in self._row), None):
            return MissingColumn(f"no {what}: '{empty}' is empty")
        return MissingColumn(
            f"no {what} among the columns ({self.names}); set {setting}, or name one {', '.join(usual)}"
        )

    def prompt(self) -> list[Json] | None:
        named = self._options.prompt_column
        if template := self._options.prompt_template:
            return [{"role": "user", "content": self.columns.fill(template, named)}]
        if named:
            self.columns.require(named, "prompt_column")
            return self.messages((named,), "user")
        if (prompt := self.messages(_PROMPT_COLUMNS[:-1], "user")) is not None:
            return prompt
        # Alpaca's rows keep what the instruction is about in a column of its own.
        parts = [as_text(value) for _, value in self.columns.present(("instruction", "input")) if not is_blank(value)]
        return [{"role": "user", "content": "\n\n".join(parts)}] if parts else None

    def messages(self, names: tuple[str, ...], role: str) -> list[Json] | None:
        """Read the first of these columns that has a value. Plain text is a message in this role."""
        for name, value in self.columns.present(names):
            if is_blank(value) or value == []:
                continue
            if isinstance(value, str) and MESSAGES_AS_TEXT.match(value):
                value = decoded(name, value, self._max_nesting)
            if isinstance(value, dict) and value.keys() & {"role", "from"}:
                value = [value]
            if is_sharegpt(value):
                return as_messages(value)
            if isinstance(value, list) and all(isinstance(message, dict) for message in value):
                return list(map(without_nulls, value))
            if isinstance(value, list | dict):
                raise ValueError(f"'{name}' must be text, or a list of messages with 'role' and 'content'")
            return [{"role": role, "content": as_text(value)}]
        return None

    def transcript(self, context: list[Json], learnt: list[Json]) -> Json:
        given = context + learnt
        system = self._row.get("system")
        if isinstance(system, str) and system.strip() and given[0].get("role") != "system":
            given = [{"role": "system", "content": system}, *given]
        messages = _chat_messages(self._with_pictures(given))
        # A greeting that opens a chat answers nothing.
        first_question = next((at for at, message in enumerate(messages) if message["role"] == "user"), len(messages))
        places = range(max(len(given) - len(learnt), first_question), len(given))
        # OpenAI's files give a reply that is only context the weight 0.
        trained = [at for at in places if messages[at]["role"] == "assistant" and given[at].get("weight") != 0]
        if not trained:
            raise ValueError("there is no reply of the assistant to a user to learn from")
        for at in trained:
            if messages[at].keys() == {"role", "content"} and not messages[at]["content"].strip():
                raise ValueError(f"message {at + 1}, a reply of the assistant, is empty")
        return {"messages": messages[: trained[-1] + 1], "tools": self._tools(), "trained": trained}

    def _with_pictures(self, messages: list[Json]) -> list[Json]:
        """Return the messages with their pictures as parts of the Responses API."""
        items = []
        for message in messages:
            if isinstance(content := message.get("content"), list):
                message = message | {"content": [response_part(part, "user") for part in content]}
            items.append(message)
        request = {"input": items}
        attach_pictures(dict(self._row), request, self._options.image_column, self._folder)
        return request["input"]

    def _tools(self) -> list[Json]:
        tools = decoded("tools", self._row.get("tools"), self._max_nesting) or []
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise ValueError("'tools' must be a list of functions")
        return [{"type": "function", "function": _function_in(tool)} for tool in tools]


def _chat_messages(given: list[Json]) -> list[Json]:
    messages = []
    unanswered: list[str] = []
    for number, original in enumerate(given, 1):
        role = original.get("role")
        if role not in ROLES:
            raise ValueError(f"message {number} has the unknown role '{role}'{did_you_mean(str(role), ROLES)}")
        if "function_call" in original:
            raise ValueError(f"message {number} has a function_call; write it as one of its tool_calls")
        if role == "user" and original.get("content") is None:
            raise ValueError(f"message {number}, of the user, has no content")
        message = {"role": role, "content": _content(original.get("content"), role)}
        if reasoning := next(filter(None, map(original.get, _REASONING_FIELDS)), None):
            message["reasoning_content"] = _text(reasoning)
        if calls := original.get("tool_calls"):
            if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
                raise ValueError(f"message {number}: tool_calls must be a list of objects")
            message["tool_calls"] = [_call(call, f"call_{number}_{at}") for at, call in enumerate(calls)]
            unanswered = [call["id"] for call in message["tool_calls"]]
        if role == "tool":
            # Datasets written for chat templates have no call ids, and answer calls in order.
            message["tool_call_id"] = original.get("tool_call_id") or next(iter(unanswered), "")
            unanswered = [other for other in unanswered if other != message["tool_call_id"]]
        messages.append(message)
    return messages


def _call(call: Json, spare_id: str) -> Json:
    function = _function_in(call)
    called = {"name": function["name"], "arguments": function.get("arguments", {})}
    return {"id": call.get("id") or spare_id, "type": "function", "function": called}


def _function_in(tool: Json) -> Json:
    """A tool or a call may be written with or without its wrapper."""
    nested = tool.get("function")
    function = nested if isinstance(nested, dict) else {name: value for name, value in tool.items() if name != "type"}
    if not isinstance(function.get("name"), str):
        raise ValueError("each tool and each call needs a name")
    return without_nulls(function)


def _content(content: Any, role: str) -> str | list[Json]:
    if not (isinstance(content, list) and any(map(_is_picture, content))):
        return _text(content)
    if role == "assistant":
        raise ValueError("a reply has a picture, which a model can't write")
    return [_chat_part(part) for part in content]


def _is_picture(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "input_image"


def _chat_part(part: Any) -> Json:
    if _is_picture(part):
        return {"type": "image_url", "image_url": {"url": part.get("image_url")}}
    return {"type": "text", "text": _text([part])}


def _text(content: Any) -> str:
    if isinstance(content, list) and content and all(isinstance(part, dict) and "type" in part for part in content):
        if other := next((part["type"] for part in content if part["type"] not in _TEXT_PARTS), None):
            raise ValueError(f"a message has a part of the type '{other}', and {_ONLY_TEXT}")
        return text_of(content)
    return "" if content is None else as_text(content)
