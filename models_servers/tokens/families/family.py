"""What a family knows, and the reading that most of them share. No I/O."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from models_servers.tokens.families.reading import Cursor, without_partial
from models_servers.tokens.grammars.calls import CallSyntax
from models_servers.tokens.grammars.lark import Lark
from ng_core.jsontext import Json


@dataclass(frozen=True)
class ToolCall:
    name: str
    # As JSON text.
    arguments: str
    # Letters and digits by which the model has named the call, where its format has such a thing.
    label: str = ""

    @classmethod
    def of(cls, name: str, arguments: Any, label: str = "") -> Self:
        """From parsed arguments, or from their JSON text."""
        return cls(name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False), label)


@dataclass(frozen=True)
class ParsedReply:
    reasoning: str
    text: str
    calls: list[ToolCall] = field(default_factory=list)


class Family:
    """One chat format. A reply is optional reasoning, and then text with calls in it.

    This class itself reads no calls. A subclass sets `call_start` and implements `read_calls`.
    """

    call_start: str = ""
    # Pairs of what opens reasoning and what closes it.
    reasoning_markers: tuple[tuple[str, str], ...] = (("<think>", "</think>"),)
    # Each ends a reply if the vocabulary has it, whatever the checkpoint's generation config says.
    end_tokens: tuple[str, ...] = ()
    # End tokens that open the next message, so that no other one can stand in for them.
    opening_tokens: tuple[str, ...] = ()
    # Tokens that close a message although the model may go on after them.
    inner_end_tokens: tuple[str, ...] = ()
    # The ways in which a reply that must call a tool may do so.
    call_syntaxes: tuple[CallSyntax, ...] = ()

    def read_calls(self, cursor: Cursor, tools: list[Json]) -> list[ToolCall]:
        """Read from just after `call_start` to the end of what it opens. After a ValueError, that stays text."""
        raise ValueError("this family has no calls")

    def write_calls(self, calls: list[ToolCall]) -> str:
        """Needed only with a template that leaves out the tools or the calls."""
        raise ValueError("neither the template nor the model's tool_format can write a tool call")

    def is_asked_for(self, prompt: str) -> bool:
        """Whether a prompt tells the model to call tools this way. It decides where a template writes no calls."""
        return False

    def thought_grammar(self, lark: Lark, prompt_tail: str, chat_template: str) -> str:
        """What may stand before a constrained answer or call. A model that reasons may still do so."""
        tail = prompt_tail.rstrip()
        for opener, closer in self.reasoning_markers:
            if tail.endswith(opener):
                return f"{lark.until(closer)} {lark.pattern('~')}"
            if closer in chat_template and not tail.endswith(closer):
                return f"({lark.text(opener)} {lark.until(closer)} {lark.pattern('~')})?"
        return ""

    def answer_grammar(self, lark: Lark, answer: str) -> str:
        """An answer with what the format writes around it."""
        return answer

    def prepare(self, messages: list[Json]) -> list[Json]:
        """The messages as this family's templates want them. The given ones must not be changed."""
        return messages

    def parse(self, sampled: str, prompt_tail: str, tools: list[Json], end_token: str = "") -> ParsedReply:
        """`sampled` is without its `end_token`. The prompt may have opened the reasoning."""
        reasoning, text, _ = self._split_reasoning(sampled, prompt_tail)
        calls: list[ToolCall] = []
        if tools and self.call_start:
            text, calls = self.split_calls(text, tools)
        return ParsedReply(reasoning.strip(), text.rstrip() if calls else text, calls)

    def settled(self, so_far: str, prompt_tail: str, tools: list[Json]) -> ParsedReply:
        """The reasoning and the text as far as nothing that follows can change them, for streaming."""
        reasoning, text, awaited = self._split_reasoning(so_far, prompt_tail)
        if awaited:
            return ParsedReply(without_partial(reasoning, [awaited]).strip(), "")
        if not reasoning and any(opener.startswith(text.lstrip()) for opener, _ in self.reasoning_markers):
            return ParsedReply("", "")
        return ParsedReply(reasoning.strip(), self.before_calls(text) if tools and self.call_start else text)

    def split_calls(self, text: str, tools: list[Json]) -> tuple[str, list[ToolCall]]:
        """The text without its calls, and those."""
        kept: list[str] = []
        calls: list[ToolCall] = []
        position = 0
        while (start := text.find(self.call_start, position)) >= 0:
            inside = start + len(self.call_start)
            cursor = Cursor(text, inside)
            try:
                found = self.read_calls(cursor, tools)
            except (ValueError, RecursionError):
                found = []
            kept.append(text[position : start if found else inside])
            position = cursor.position if found else inside
            calls += found
        return "".join(kept) + text[position:], calls

    def before_calls(self, text: str) -> str:
        """The start of an unfinished text that can't become part of a call."""
        return without_partial(text.partition(self.call_start)[0], [self.call_start]).rstrip()

    def _split_reasoning(self, sampled: str, prompt_tail: str) -> tuple[str, str, str]:
        """The reasoning, the text, and the marker that is still to close the reasoning."""
        for opener, closer in self.reasoning_markers:
            if prompt_tail.rstrip().endswith(opener):
                opened = sampled
            elif sampled.lstrip().startswith(opener):
                opened = sampled.lstrip().removeprefix(opener)
            else:
                continue
            reasoning, closed, text = opened.partition(closer)
            return reasoning, text.lstrip(), "" if closed else closer
        return "", sampled, ""
