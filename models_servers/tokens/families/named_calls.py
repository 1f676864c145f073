"""Families that write a tool's name, a control token, and then the arguments as JSON."""

import hashlib
import re
from dataclasses import replace

from models_servers.tokens.families.call_ids import label_of, with_call_ids
from models_servers.tokens.families.family import Family, ToolCall
from models_servers.tokens.families.json_calls import JSON_CALL, call_from, read_list
from models_servers.tokens.families.reading import Cursor
from models_servers.tokens.grammars.calls import CallSyntax
from ng_core.jsontext import Json

_MISTRAL_ID = re.compile("[A-Za-z0-9]{9}")


def _deepseek_syntax(call: str) -> CallSyntax:
    return CallSyntax(
        f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>", "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    )


class DeepSeekV31(Family):
    call_start = "<｜tool▁calls▁begin｜>"
    call_syntaxes = (_deepseek_syntax("NAME<｜tool▁sep｜>ARGUMENTS"),)

    def read_calls(self, cursor: Cursor, tools: list[Json]) -> list[ToolCall]:
        calls = []
        while cursor.accept("<｜tool▁call▁begin｜>"):
            calls.append(self._read_call(cursor))
            cursor.expect("<｜tool▁call▁end｜>")
        cursor.expect(r"<｜tool▁calls▁end｜>|\Z")
        return calls

    def write_calls(self, calls: list[ToolCall]) -> str:
        written = "".join(f"<｜tool▁call▁begin｜>{self._write_call(call)}<｜tool▁call▁end｜>" for call in calls)
        return f"{self.call_start}{written}<｜tool▁calls▁end｜>"

    def _read_call(self, cursor: Cursor) -> ToolCall:
        name = cursor.expect(r"([^<\n]+)<｜tool▁sep｜>")[1]
        return ToolCall.of(name, cursor.json())

    def _write_call(self, call: ToolCall) -> str:
        return f"{call.name}<｜tool▁sep｜>{call.arguments}"


class DeepSeekV3(DeepSeekV31):
    """V3 and R1, which put the arguments in a code block."""

    call_syntaxes = (_deepseek_syntax("function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```"),)

    def _read_call(self, cursor: Cursor) -> ToolCall:
        name = cursor.expect(r"function<｜tool▁sep｜>([^<\n]+)\s*```json")[1]
        arguments = cursor.json()
        cursor.expect("```")
        return ToolCall.of(name, arguments)

    def _write_call(self, call: ToolCall) -> str:
        return f"function<｜tool▁sep｜>{call.name}\n```json\n{call.arguments}\n```"


class KimiK2(Family):
    """A call's name is only in its id, `functions.NAME:NUMBER`, and its template writes the id that it is given."""

    call_start = "<|tool_calls_section_begin|>"
    call_syntaxes = (
        CallSyntax(
            "<|tool_call_begin|>functions.NAME:NUMBER<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
            opener=call_start,
            closer="<|tool_calls_section_end|>",
        ),
    )

    def read_calls(self, cursor: Cursor, tools: list[Json]) -> list[ToolCall]:
        calls = []
        while cursor.accept(r"<\|tool_call_begin\|>"):
            header = cursor.expect(r"(?:functions\.)?([^\s<]+):([0-9]{1,9})\s*<\|tool_call_argument_begin\|>")
            calls.append(ToolCall.of(header[1], cursor.json(), label=header[2]))
            cursor.expect(r"<\|tool_call_end\|>")
        cursor.expect(r"<\|tool_calls_section_end\|>|\Z")
        return calls

    def prepare(self, messages: list[Json]) -> list[Json]:
        def rename(call_id: str, name: str, number: int) -> str:
            label = label_of(call_id)
            return f"functions.{name}:{label if re.fullmatch('[0-9]{1,9}', label) else number}"

        return with_call_ids(messages, rename)


class Mistral(Family):
    """Up to Small 3.1 the calls are one JSON list. Later models write each by itself."""

    call_start = "[TOOL_CALLS]"
    reasoning_markers = (("[THINK]", "[/THINK]"), *Family.reasoning_markers)
    call_syntaxes = (
        CallSyntax(JSON_CALL, "[TOOL_CALLS]~[", "]", ",~"),
        CallSyntax("[TOOL_CALLS]NAME[CALL_ID]LABEL[ARGS]ARGUMENTS", separator=""),
        CallSyntax("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", separator=""),
    )

    def read_calls(self, cursor: Cursor, tools: list[Json]) -> list[ToolCall]:
        if header := cursor.accept(r"([^\s\[]+)(?:\[CALL_ID\]([^\s\[]*))?\[ARGS\]"):
            return [ToolCall.of(header[1], cursor.json(), _valid_label(header[2]))]
        return [replace(call_from(value), label=_valid_label(value.get("id"))) for value in read_list(cursor)]

    def prepare(self, messages: list[Json]) -> list[Json]:
        def rename(call_id: str, name: str, number: int) -> str:
            digest = hashlib.sha256(call_id.encode(errors="surrogatepass")).hexdigest()
            return _valid_label(label_of(call_id)) or digest[:9]

        return with_call_ids(messages, rename)


def _valid_label(label: object) -> str:
    """Mistral's templates refuse any id but nine letters and digits."""
    return label if isinstance(label, str) and _MISTRAL_ID.fullmatch(label) else ""
