"""gpt-oss. A reply is several messages, each with a header that names its channel and perhaps a tool."""

import contextlib
import re
from collections.abc import Iterator

from models_servers.tokens.families.family import Family, ParsedReply, ToolCall
from models_servers.tokens.families.reading import json_value, without_partial
from models_servers.tokens.grammars.calls import CallSyntax
from models_servers.tokens.grammars.lark import Lark
from ng_core.jsontext import Json
from ng_core.modeling.grammar import GrammarError

_START = "<|start|>assistant"
_BODY = "<|message|>"
_END = "<|end|>"
_FINAL = re.compile(r"<\|channel\|>\s*final\b")
_RECIPIENT = re.compile(r"\bto=functions\.([^\s<]+)")


class Harmony(Family):
    """Only the final channel is the answer. Whatever else is not a call counts as reasoning."""

    call_start = "to=functions."
    reasoning_markers = ((f"<|channel|>analysis{_BODY}", _END),)
    end_tokens = ("<|return|>", "<|call|>")
    inner_end_tokens = (_END,)
    call_syntaxes = tuple(
        CallSyntax(f"{header}json{_BODY}ARGUMENTS", separator=None)
        for header in (
            "<|channel|>commentary to=functions.NAME~<|constrain|>",
            "<|channel|>commentary to=functions.NAME ",
            " to=functions.NAME<|channel|>commentary ",
        )
    )

    def thought_grammar(self, lark: Lark, prompt_tail: str, chat_template: str) -> str:
        if not prompt_tail.endswith(_START):
            raise GrammarError("the chat template has begun the reply's header")
        [(opener, closer)] = self.reasoning_markers
        return f"({lark.text(opener)} {lark.until(closer)} {lark.text(_START)})?"

    def answer_grammar(self, lark: Lark, answer: str) -> str:
        headers = (f"<|channel|>final{_BODY}", f"<|channel|>final <|constrain|>json{_BODY}")
        return f"{lark.one_of(map(lark.text, headers))} {answer}"

    def parse(self, sampled: str, prompt_tail: str, tools: list[Json], end_token: str = "") -> ParsedReply:
        reply = _whole_reply(sampled, prompt_tail)
        if "<|" not in reply:
            return ParsedReply("", sampled)
        thoughts: list[str] = []
        for header, body in _messages(reply):
            if recipient := _RECIPIENT.search(header):
                with contextlib.suppress(ValueError):
                    if tools:
                        return ParsedReply(_joined(thoughts), "", [ToolCall.of(recipient[1], json_value(body))])
            elif _FINAL.search(header):
                return ParsedReply(_joined(thoughts), body)
            thoughts.append(body)
        return ParsedReply(_joined(thoughts), "")

    def settled(self, so_far: str, prompt_tail: str, tools: list[Json]) -> ParsedReply:
        thoughts: list[str] = []
        for header, body in _messages(_whole_reply(without_partial(so_far, [_END]), prompt_tail)):
            if _RECIPIENT.search(header):
                break
            if _FINAL.search(header):
                return ParsedReply(_joined(thoughts), body)
            thoughts.append(body)
        return ParsedReply(_joined(thoughts), "")

    def prepare(self, messages: list[Json]) -> list[Json]:
        """The template reads `thinking`, refuses it beside a call's text, and writes one call of a message."""
        prepared: list[Json] = []
        waiting: dict[str, Json] = {}
        for message in messages:
            if message["role"] != "assistant":
                if call := waiting.pop(str(message.get("tool_call_id")), None):
                    prepared.append({"role": "assistant", "content": "", "tool_calls": [call]})
                prepared.append(message)
                continue
            thinking = message.get("reasoning_content") or message.get("thinking") or ""
            changes: Json = {}
            if calls := message.get("tool_calls"):
                thinking = _joined([thinking, message["content"]])
                changes = {"content": "", "tool_calls": calls[:1]}
                waiting = {str(call.get("id")): call for call in calls[1:]}
            prepared.append(message | changes | ({"thinking": thinking} if thinking else {}))
        return prepared


def _whole_reply(sampled: str, prompt_tail: str) -> str:
    """The prompt may have begun the first header."""
    _, started, begun = prompt_tail.rpartition(_START)
    return begun + sampled if started and _END not in begun else sampled


def _messages(reply: str) -> Iterator[tuple[str, str]]:
    for message in reply.split(_END):
        header, has_body, body = message.partition(_BODY)
        if has_body:
            yield header, body


def _joined(thoughts: list[str]) -> str:
    return "\n\n".join(thought.strip() for thought in thoughts if thought.strip())
