"""What a saved row says, whoever wrote it. Any field may be missing or of another type. No I/O."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from itertools import takewhile
from typing import Any

from ng_core.jsontext import Json, dumps, loads
from ng_core.protocol.responses import text_of

BOM = b"\xef\xbb\xbf"
# A rollout passes with at least this reward.
PASS = 1.0
_PREVIEW_CHARS = 200
_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,4})?"
_FIELD_WITH_NUMBER = re.compile(rf'(?P<field>.*":) *(?P<number>{_NUMBER}) *')


def parse(line: bytes, fast: Callable[[bytes], Any] = loads) -> Json | None:
    for parser in (fast, loads):
        try:
            row = parser(line.removeprefix(BOM))
        except ValueError:
            continue
        return row if isinstance(row, dict) else None
    return None


def at(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def number(value: Any) -> float | None:
    # The bound keeps sums and squares finite.
    return float(value) if isinstance(value, int | float) and abs(value) < 1e100 else None


def failure_of(row: Json) -> str | None:
    """The kind of failure. NeMo Gym marks one by a flag beside a reward of 0, which is then no score."""
    if (error := row.get("error")) and row.get("reward") is None:
        return str(at(error, "type") or "error")
    if "termination" not in row and (kind := row.get("_ng_failure_class") or row.get("failure_kind")):
        return str(kind)
    return "mask_sample" if "termination" not in row and row.get("mask_sample") is True else None


def reward_or_part(row: Json, part: str | None) -> float | None:
    """Return the scored row's reward, or the named part of it. It is None if the row lacks that part."""
    return row["reward"] if part is None else number(at(row, "rewards", part))


def prompt_of(row: Json) -> str:
    """The user's last message before the model's first reply. An environment's opening turn may be that."""
    opening = list(takewhile(lambda item: at(item, "role") in ("user", "system", "developer"), output_of(row)))
    given = at(row, "responses_create_params", "input") or row.get("messages") or row.get("prompt")
    if any(item["role"] == "user" for item in opening):
        given = opening
    if isinstance(given, list):
        return next((text_of(item.get("content")) for item in reversed(given) if at(item, "role") == "user"), "")
    return text_of(given or row.get("question"))


def output_of(row: Json) -> list[Any]:
    output = at(row, "response", "output")
    return output if isinstance(output, list) else []


def preview(row: Json) -> Json:
    """A reply's end is shown, because the answer is there."""
    said = (text_of(item.get("content")) for item in reversed(output_of(row)) if at(item, "role") == "assistant")
    reply = next(filter(None, said), None) or text_of(row.get("response"))
    reply = reply if len(reply) <= _PREVIEW_CHARS else "…" + reply[-_PREVIEW_CHARS:]
    if failure_of(row):
        reply = str(at(row, "error", "message") or row.get("error") or row.get("failure_reason") or "")
    return {"prompt": prompt_of(row)[:_PREVIEW_CHARS], "reply": reply[: _PREVIEW_CHARS + 1]}


def matcher(text: str) -> Callable[[bytes], bool]:
    """Whether a line's values hold this text, in any case. Lines are parsed only for text that is not ASCII."""
    with_number = _FIELD_WITH_NUMBER.fullmatch(text)
    sought = (with_number["field"] if with_number else text).lower()
    forms = {json.dumps(sought, ensure_ascii=False)[1:-1].encode(errors="replace")}
    if '":' in text:  # A field with its value, as the file spells it.
        forms.add(sought.encode(errors="replace"))
    finders = [_number_finder(form, Decimal(with_number["number"])) if with_number else _finder(form) for form in forms]

    def matches(line: bytes) -> bool:
        if text.isascii():
            line = line.lower()
        else:
            line = (dumps(parse(line)) if b"\\u" in line else line).decode(errors="replace").lower().encode()
        return any(finds(line) for finds in finders)

    return matches


def _finder(text: bytes) -> Callable[[bytes], bool]:
    # Inside a value a quote is escaped, so a bare one before a colon ends a field's name.
    pattern = re.compile(re.escape(text) + rb'(?!\w*":)')

    def finds(line: bytes) -> bool:
        start = line.find(text)
        return start >= 0 and pattern.search(line, start) is not None

    return finds


def _number_finder(field: bytes, wanted: Decimal) -> Callable[[bytes], bool]:
    """Numbers are compared by their values, so 1 finds 1.0, and neither 12 nor 1.5."""
    pattern = re.compile(re.escape(field) + rf" *({_NUMBER})".encode())
    return lambda line: any(Decimal(found.decode()) == wanted for found in pattern.findall(line))
