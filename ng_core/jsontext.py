"""JSON in and out, fast, and without losing big integers or lone surrogates."""

import json
from typing import Any

import orjson
from pydantic_core import from_json

Json = dict[str, Any]

MAX_BODY_BYTES = 64 * 1024 * 1024
MAX_NESTING = 100
_CONTAINERS = (dict, list)


def loads(data: bytes | str) -> Any:
    """Parse JSON or raise ValueError. orjson would round integers above 64 bits to floats."""
    try:
        return from_json(data)
    except (ValueError, TypeError):
        try:
            return json.loads(data)
        except RecursionError:
            raise ValueError("nested too deeply") from None


def loads_within(data: bytes, max_nesting: int) -> Any:
    """`loads` for input from outside."""
    value = loads(data)
    # Counting the brackets of a long prompt would take as long as parsing it.
    if len(data) > 4096 and _has_at_most(value, max_nesting):
        return value
    if data.count(b"[") + data.count(b"{") > max_nesting:
        check_nesting(value, max_nesting)
    return value


def _has_at_most(value: Any, members: int) -> bool:
    found = [value]
    for member in found:
        if isinstance(member, _CONTAINERS):
            if len(found) + len(member) > members:
                return False
            found += member.values() if isinstance(member, dict) else member
    return True


def check_nesting(value: Any, max_nesting: int) -> None:
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(max_nesting):
        members = (member for outer in level for member in (outer.values() if isinstance(outer, dict) else outer))
        level = [member for member in members if isinstance(member, _CONTAINERS)]
        if not level:
            return
    raise ValueError(f"nested more than {max_nesting} deep (max_nesting)")


def dumps(value: Any) -> bytes:
    try:
        data = orjson.dumps(value)
    except TypeError:
        return json.dumps(value, separators=(",", ":")).encode()
    # orjson's result keeps a buffer of eight times its longest string. A copy lets the next call use that again.
    return data if len(data) < 4096 else bytes(memoryview(data))


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else dumps(value).decode()
