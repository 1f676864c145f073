"""What every grader needs from a reply and its task. The work is linear in the reply's length."""

import json
import re
from typing import Any

from ng_core.protocol.errors import MeshError

_BRACE = re.compile(r"[{}]")
_MAX_BOX = 2000


def without_thinking(reply: str) -> str:
    """The reply without its `<think>` block, whether or not the block was opened or closed."""
    before, opened, _ = reply.partition("<think>")
    _, closed, after = reply.rpartition("</think>")
    visible = (before if opened or not closed else "") + "\n" + (after.partition("<think>")[0] if closed else "")
    return visible.strip()


def last_box(text: str) -> str | None:
    """What the last `\\boxed{...}` holds. Only one box counts, so writing several can't help."""
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in _BRACE.finditer(rest[:_MAX_BOX] if found else ""):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()].strip()
    return None


def from_json_text(value: Any) -> Any:
    """CSV files, and some datasets, hold a task's lists and mappings as text."""
    return json.loads(value) if isinstance(value, str) else value


def unreadable_gold(gold: str, why: str) -> MeshError:
    return MeshError("unreadable_gold", f"the expected answer {gold[:100]!r} {why}", status=422)
