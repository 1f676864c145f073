"""Gemma 4, whose arguments are like JSON with bare keys and a token for a quotation mark."""

import json
from collections.abc import Iterator
from typing import Any

from models_servers.tokens.families.family import Family, ToolCall
from models_servers.tokens.families.gemma_grammar import gemma_arguments
from models_servers.tokens.families.reading import Cursor, json_value
from models_servers.tokens.grammars.calls import CallSyntax
from ng_core.jsontext import Json

_QUOTE = r'<\|"\|>'


class Gemma4(Family):
    call_start = "<|tool_call>"
    reasoning_markers = (("<|channel>thought", "<channel|>"),)
    end_tokens = ("<turn|>", "<|tool_response>")
    opening_tokens = ("<|tool_response>",)
    call_syntaxes = (
        CallSyntax("<|tool_call>call:NAME{ARGUMENTS}<tool_call|>", separator="", arguments=gemma_arguments),
    )

    def read_calls(self, cursor: Cursor, tools: list[Json]) -> list[ToolCall]:
        name = cursor.expect(r"call:([^\s{<]+)(?=\{)")[1]
        # Through JSON, for its bound on nesting.
        arguments = json_value(json.dumps(_read_value(cursor)))
        cursor.expect(r"<tool_call\|>|\Z")
        return [ToolCall.of(name, arguments)]

    def prepare(self, messages: list[Json]) -> list[Json]:
        """The template would put a message's text after the results of its calls, and end the model's turn there."""
        prepared = []
        for message in messages:
            if message.get("tool_calls") and message["content"]:
                prepared.append({key: value for key, value in message.items() if key != "tool_calls"})
                prepared.append({"role": "assistant", "content": "", "tool_calls": message["tool_calls"]})
            else:
                prepared.append(message)
        return prepared


def _read_value(cursor: Cursor) -> Any:
    if cursor.accept(_QUOTE):
        return cursor.until(_QUOTE)
    if cursor.accept(r"\{"):
        return {_read_key(cursor): _read_value(cursor) for _ in _members(cursor, r"\}")}
    if cursor.accept(r"\["):
        return [_read_value(cursor) for _ in _members(cursor, r"\]")]
    return None if cursor.accept("None") else cursor.json()


def _read_key(cursor: Cursor) -> str:
    key = cursor.until(_QUOTE) if cursor.accept(_QUOTE) else cursor.expect(r"[^:,{}<]+")[0].strip()
    cursor.expect(":")
    return key


def _members(cursor: Cursor, closer: str) -> Iterator[None]:
    """Yield before each member, for the caller to read it."""
    if cursor.accept(closer):
        return
    yield
    while cursor.accept(","):
        yield
    cursor.expect(closer)
