"""Families that write each argument between tags, with strings unquoted.

A value may itself hold a closing tag, so it ends only at one that the rest of a call follows.
"""

import json

from models_servers.tokens.families.family import Family, ToolCall
from models_servers.tokens.families.reading import Cursor, json_value
from models_servers.tokens.families.schema_types import typed_argument
from models_servers.tokens.grammars.calls import CallSyntax, TaggedArguments
from ng_core.jsontext import Json


class QwenXml(Family):
    """Qwen3-Coder, Qwen 3.5 and Nemotron 3."""

    call_start = "<tool_call>"
    _ARGUMENTS = TaggedArguments("<parameter=KEY>\n", "<parameter=KEY>\n", "\n</parameter>")
    call_syntaxes = (CallSyntax("<tool_call>~<function=NAME>~ARGUMENTS</function>~</tool_call>", arguments=_ARGUMENTS),)
    # The last closer may have been a stop string.
    _CALL_END = r"</function>\s*(?:</tool_call>|(?=<tool_call>)|\Z)"

    def read_calls(self, cursor: Cursor, tools: list[Json]) -> list[ToolCall]:
        name = cursor.expect(r"<function=([^>\n]+)>")[1]
        arguments = {}
        while parameter := cursor.accept(r"<parameter=([^>\n]+)>"):
            text = cursor.until(rf"</parameter>(?=\s*(?:<parameter=|{self._CALL_END}))")
            # The format puts one line break on each side. Any other white space belongs to the value.
            text = text.removeprefix("\n").removesuffix("\n")
            arguments[parameter[1]] = typed_argument(text, tools, name, parameter[1])
        cursor.expect(self._CALL_END)
        return [ToolCall.of(name, arguments)]

    def write_calls(self, calls: list[ToolCall]) -> str:
        blocks = []
        for call in calls:
            parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in _as_texts(call).items())
            blocks.append(f"<tool_call>\n<function={call.name}>\n{parameters}</function>\n</tool_call>")
        return "\n".join(blocks)


class Glm(Family):
    """GLM 4.5 and later. A reply has no closer, and ends where the model starts someone else's message."""

    call_start = "<tool_call>"
    end_tokens = opening_tokens = ("<|user|>", "<|observation|>")
    _BEFORE_VALUE = "<arg_key>KEY</arg_key>~<arg_value>"
    _ARGUMENTS = TaggedArguments(_BEFORE_VALUE, _BEFORE_VALUE, "</arg_value>")
    call_syntaxes = (CallSyntax("~<tool_call>NAME~ARGUMENTS</tool_call>", separator="", arguments=_ARGUMENTS),)

    def read_calls(self, cursor: Cursor, tools: list[Json]) -> list[ToolCall]:
        name = cursor.expect(r"[^\s<{\[(]+")[0]
        arguments = {}
        while key := cursor.accept(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>"):
            text = cursor.until(r"</arg_value>(?=\s*(?:<arg_key>|</tool_call>))")
            arguments[key[1]] = typed_argument(text, tools, name, key[1])
        cursor.expect("</tool_call>")
        return [ToolCall.of(name, arguments)]


def _dsml_syntax(section: str, space: str) -> CallSyntax:
    """Each release has its own name for the section, and one a space in its tags."""
    tag = f"｜DSML｜{space}"
    before = f'<{tag}parameter name="KEY" string="%s">'
    arguments = TaggedArguments(before % "true", before % "false", f"</{tag}parameter>")
    call = f'<{tag}invoke name="NAME">~ARGUMENTS</{tag}invoke>~'
    return CallSyntax(call, f"~<{tag}{section}>~", f"</{tag}{section}>", "", arguments)


class DeepSeekDsml(Family):
    """DeepSeek V3.2 and V4. The model says which values are strings."""

    call_start = "<｜DSML｜"
    call_syntaxes = (_dsml_syntax("function_calls", ""), _dsml_syntax("tool_calls", ""), _dsml_syntax("calls", " "))

    def read_calls(self, cursor: Cursor, tools: list[Json]) -> list[ToolCall]:
        section = cursor.expect(r"(function_calls|tool_calls|calls)>")[1]
        calls = []
        while invoke := cursor.accept(r'<｜DSML｜ ?invoke name="([^"]+)">'):
            arguments = {}
            while parameter := cursor.accept(r'<｜DSML｜ ?parameter name="([^"]+)" string="(true|false)">'):
                text = cursor.until(r"</｜DSML｜ ?parameter>(?=\s*(?:<｜DSML｜ ?parameter |</｜DSML｜ ?invoke>))")
                arguments[parameter[1]] = text if parameter[2] == "true" else json_value(text)
            cursor.expect("</｜DSML｜ ?invoke>")
            calls.append(ToolCall.of(invoke[1], arguments))
        cursor.expect(rf"</｜DSML｜ ?{section}>|\Z")
        return calls


def _as_texts(call: ToolCall) -> dict[str, str]:
    arguments = json_value(call.arguments)
    return {key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for key, v in arguments.items()}
