"""Sampled text to reasoning, an answer and tool calls. What does not parse as a call stays text. No I/O."""

import contextlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from ng_core.jsontext import MAX_NESTING, Json, loads_within

ToolFormat = Literal["hermes", "qwen_xml", "llama3"]
# A tool's name, and its arguments as JSON text.
ToolCall = tuple[str, str]

_THINK, _END_THINK, _CALL, _END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"


@dataclass(frozen=True)
class Turn:
    reasoning: str
    text: str
    calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class Parser:
    """`thinking` says that the prompt has already opened a reasoning block."""

    tool_format: ToolFormat | None
    tools: list[Json]
    thinking: bool

    def parse(self, sampled: str) -> Turn:
        reasoning, text = self._split(sampled)
        calls: list[ToolCall] = []
        if self.tools and self.tool_format == "llama3":
            calls = _bare_json_calls(text.strip().removeprefix(_PYTHON_TAG))
            text = "" if calls else text
        elif self.tools:
            text, *blocks = text.split(_CALL)
            for block in blocks:
                inner, closer, after = block.partition(_END_CALL)
                call = _xml_call(inner, self.tools) if self.tool_format == "qwen_xml" else as_call(_value(inner))
                calls += [call] if call else []
                text += after if call else f"{_CALL}{inner}{closer}{after}"
        return Turn(reasoning.strip(), text.rstrip() if calls else text, calls)

    def settled(self, so_far: str) -> Turn:
        """The reasoning and the text as far as nothing that follows can change them, for streaming."""
        if not self.thinking and _THINK.startswith(so_far.lstrip()):
            return Turn("", "")
        reasoning, text = self._split(so_far)
        if _END_THINK not in so_far:
            reasoning = without_partial(reasoning, [_END_THINK])
        if self.tools and self.tool_format == "llama3":
            text = "" if text.lstrip().startswith(("{", "<")) else text.rstrip()
        elif self.tools:
            text = without_partial(text.partition(_CALL)[0], [_CALL]).rstrip()
        return Turn(reasoning.strip(), text)

    def _split(self, sampled: str) -> tuple[str, str]:
        if not (self.thinking or sampled.lstrip().startswith(_THINK)):
            return "", sampled
        opened = sampled if self.thinking else sampled.lstrip().removeprefix(_THINK)
        reasoning, _, text = opened.partition(_END_THINK)
        return reasoning, text.lstrip()


def without_partial(text: str, markers: Iterable[str]) -> str:
    """Leave off an ending that may turn out to be the start of a marker."""
    lengths = (n for marker in markers for n in range(1, len(marker)) if text.endswith(marker[:n]))
    return text[: len(text) - max(lengths, default=0)]


def as_call(value: Any) -> ToolCall | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    return value["name"], arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _value(text: str, otherwise: Any = None) -> Any:
    with contextlib.suppress(ValueError):
        return loads_within(text.encode(errors="surrogatepass"), MAX_NESTING)
    return otherwise


def _bare_json_calls(text: str) -> list[ToolCall]:
    """Llama 3 writes objects with `name` and `parameters`, and nothing else but a `;` between them."""
    calls = []
    while text := text.lstrip("; \n"):
        try:
            _, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            return []
        value = _value(text[:end])
        if (call := as_call(value)) is None or not value.keys() & {"parameters", "arguments"}:
            return []
        calls.append(call)
        text = text[end:]
    return calls


def _xml_call(block: str, tools: list[Json]) -> ToolCall | None:
    match = re.fullmatch(r"<function=([^>\n]+)>(.*)</function>", block.strip(), re.DOTALL)
    if not match:
        return None
    arguments = {}
    for parameter in match[2].split("<parameter=")[1:]:
        name, _, rest = parameter.partition(">")
        text, closed, _ = rest.rpartition("</parameter>")
        if not closed:
            return None
        # The format puts one line break on each side. Any other white space belongs to the value.
        text = text.removeprefix("\n").removesuffix("\n")
        literal = {"True": "true", "False": "false", "None": "null"}.get(text, text)
        arguments[name] = text if _takes_text(tools, match[1], name) else _value(literal, text)
    return as_call({"name": match[1], "arguments": arguments})


def _takes_text(tools: list[Json], tool_name: str, parameter: str) -> bool:
    """XML has no types, so `7` is a number or a string as the tool's schema says."""
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        schema = functions[tool_name]["parameters"]["properties"][parameter]
        return any("string" in (option.get("type") or "") for option in schema.get("anyOf", [schema]))
    return True
