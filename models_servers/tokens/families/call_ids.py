"""Call ids, for the formats in which the model writes one and sees it again beside the result. No I/O."""

import itertools
from collections.abc import Callable

from ng_core.jsontext import Json


def with_label(call_id: str, label: str) -> str:
    """The model's own label may repeat, so it only ends an id that is unique."""
    return f"{call_id}_{label}" if label else call_id


def label_of(call_id: str) -> str:
    return call_id.rpartition("_")[2]


def with_call_ids(messages: list[Json], rename: Callable[[str, str, int], str]) -> list[Json]:
    """`rename` is given a call's id, its tool's name and its number in the conversation."""
    numbers = itertools.count()
    new_ids: dict[str, str] = {}
    renamed = []
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            old = str(call.get("id", ""))
            new_ids[old] = rename(old, call["function"]["name"], next(numbers))
            calls.append(call | {"id": new_ids[old]})
        changes: Json = {"tool_calls": calls} if calls else {}
        if message["role"] == "tool":
            old = str(message.get("tool_call_id", ""))
            changes["tool_call_id"] = new_ids.get(old) or rename(old, "", 0)
        renamed.append(message | changes)
    return renamed
