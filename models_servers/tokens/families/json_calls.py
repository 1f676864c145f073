"""Families that write a call as one JSON object with its name and arguments."""

import json
import re
from dataclasses import replace
from typing import Any

from models_servers.tokens.families.family import Family, ParsedReply, ToolCall
from models_servers.tokens.families.reading import Cursor
from models_servers.tokens.grammars.calls import CallSyntax
from ng_core.jsontext import Json

JSON_CALL = '{"name":~"NAME",~"arguments":~ARGUMENTS}'


def call_from(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call is an object with a name")
    return ToolCall.of(value["name"], value.get("arguments", value.get("parameters", {})))


def read_list(cursor: Cursor) -> list[Any]:
    values = cursor.json()
    if not isinstance(values, list):
        raise ValueError("expected a list of calls")
    return values


def _as_object(call: ToolCall, key: str = "arguments") -> str:
    return f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "{key}": {call.arguments}}}'


class Hermes(Family):
    """Also Qwen 2.5 and 3, SmolLM3 and Granite 4, and what we ask of a model whose template ignores tools."""

    call_start = "<tool_call>"
    call_syntaxes = (CallSyntax(f"<tool_call>~{JSON_CALL}~</tool_call>"),)

    def read_calls(self, cursor: Cursor, tools: list[Json]) -> list[ToolCall]:
        call = call_from(cursor.json())
        # The closer may have been a stop string.
        cursor.expect(r"</tool_call>|(?=<tool_call>)|\Z")
        return [call]

    def write_calls(self, calls: list[ToolCall]) -> str:
        return "".join(f"<tool_call>{_as_object(call)}</tool_call>" for call in calls)

    def is_asked_for(self, prompt: str) -> bool:
        shows_an_object = re.search(r'<tool_call>(\s|\\n)*\{+\s*"(name|arguments)"', prompt)
        return bool(shows_an_object or re.search(r"(?i)\bjson object\b[^.]*<tool_call>", prompt))


class Llama3(Family):
    """A reply is objects with nothing but a `;` between them, or text, which may hold calls in `<function=…>`."""

    call_start = "<function="
    end_tokens = ("<|eot_id|>", "<|eom_id|>")
    _BARE_CALL = '{"name":~"NAME",~"parameters":~ARGUMENTS}'
    call_syntaxes = (
        CallSyntax(_BARE_CALL, separator=";~"),
        CallSyntax(_BARE_CALL, opener="<|python_tag|>", separator=";~"),
        CallSyntax("<function=NAME>ARGUMENTS</function>"),
    )

    def read_calls(self, cursor: Cursor, tools: list[Json]) -> list[ToolCall]:
        name = cursor.expect(r"([^\s<>]+)>")[1]
        arguments = cursor.json()
        if not isinstance(arguments, dict):
            raise ValueError("the arguments must be an object")
        cursor.expect(r"</function>|\Z")
        return [ToolCall.of(name, arguments)]

    def split_calls(self, text: str, tools: list[Json]) -> tuple[str, list[ToolCall]]:
        if calls := self._bare_calls(text):
            return "", calls
        rest, calls = super().split_calls(text, tools)
        return rest.removeprefix("<|python_tag|>") if calls else text, calls

    def _bare_calls(self, text: str) -> list[ToolCall]:
        cursor = Cursor(text)
        cursor.accept(r"<\|python_tag\|>")
        calls = []
        try:
            while not cursor.accept(r"[;\s]*\Z"):
                cursor.accept(r"[;\s]*")
                value = cursor.json()
                calls.append(call_from(value))
                if not value.keys() & {"parameters", "arguments"}:
                    return []
        except (ValueError, RecursionError):
            return []
        return calls

    def before_calls(self, text: str) -> str:
        return "" if text.lstrip().startswith(("{", "<", ";")) else super().before_calls(text)

    def write_calls(self, calls: list[ToolCall]) -> str:
        return "; ".join(_as_object(call, "parameters") for call in calls)


class Granite3(Family):
    call_start = "<|tool_call|>"
    call_syntaxes = (CallSyntax(JSON_CALL, "<|tool_call|>[", "]", ",~"),)

    def read_calls(self, cursor: Cursor, tools: list[Json]) -> list[ToolCall]:
        return [call_from(value) for value in read_list(cursor)]

    def write_calls(self, calls: list[ToolCall]) -> str:
        return f"{self.call_start}[{', '.join(map(_as_object, calls))}]"

    def is_asked_for(self, prompt: str) -> bool:
        return "<|tool_call|> followed by a JSON list" in prompt

    def parse(self, sampled: str, prompt_tail: str, tools: list[Json], end_token: str = "") -> ParsedReply:
        parsed = super().parse(sampled, prompt_tail, tools)
        # After thinking, it wraps its answer.
        if parsed.text.startswith("<response>"):
            return replace(parsed, text=parsed.text.removeprefix("<response>").rstrip().removesuffix("</response>"))
        return parsed

    def settled(self, so_far: str, prompt_tail: str, tools: list[Json]) -> ParsedReply:
        parsed = super().settled(so_far, prompt_tail, tools)
        return replace(parsed, text="") if parsed.text.startswith("<") or not parsed.text else parsed


class Phi4Mini(Family):
    """Its template takes the tools from the system message, and writes no calls."""

    call_start = "<|tool_call|>"
    call_syntaxes = (CallSyntax(JSON_CALL, "<|tool_call|>[", "]<|/tool_call|>", ",~"),)

    def read_calls(self, cursor: Cursor, tools: list[Json]) -> list[ToolCall]:
        written = cursor.json()
        calls = [call_from(value) for value in (written if isinstance(written, list) else [written])]
        cursor.expect(r"<\|/tool_call\|>|\Z")
        return calls

    def write_calls(self, calls: list[ToolCall]) -> str:
        return f"<|tool_call|>[{', '.join(map(_as_object, calls))}]<|/tool_call|>"

    def is_asked_for(self, prompt: str) -> bool:
        return "<|tool|>" in prompt and "<|/tool|>" in prompt


class Nemotron(Family):
    """Nemotron Nano 2 and Llama-Nemotron. Nemotron 3 writes Qwen's XML."""

    call_start = "<TOOLCALL>"
    call_syntaxes = (CallSyntax(JSON_CALL, "<TOOLCALL>[", "]</TOOLCALL>", ",~"),)

    def read_calls(self, cursor: Cursor, tools: list[Json]) -> list[ToolCall]:
        calls = [call_from(value) for value in read_list(cursor)]
        cursor.expect(r"</TOOLCALL>|\Z")
        return calls

    def write_calls(self, calls: list[ToolCall]) -> str:
        return f"<TOOLCALL>[{', '.join(map(_as_object, calls))}]</TOOLCALL>"

    def is_asked_for(self, prompt: str) -> bool:
        # Nano 2's template drops the calls of the last message, which is where the probe looks for them.
        return bool(re.search(r'<TOOLCALL>\[\{+"name"', prompt))
