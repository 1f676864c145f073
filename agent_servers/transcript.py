"""The turns of one episode, gathered into a single response."""

from typing import Any

from ng_core.jsontext import Json
from ng_core.protocol.conversation import ENVIRONMENT_ROLES, EnvironmentTurn, Opening
from ng_core.protocol.picture_parts import ToolOutput
from ng_core.protocol.responses import CONSULTATIONS, ENDED_BY_ENVIRONMENT, STARTING_STATE, as_items


class Transcript:
    def __init__(self, params: Json) -> None:
        self.params = params
        self._prompt = as_items(params["input"])
        self._items: list[Json] = []
        self._last: Json = {}
        self._usage: Json = {}
        self._notes: Json = {}
        self.response_ids: list[str] = []

    @property
    def started(self) -> bool:
        return bool(self._last)

    @property
    def cut_short(self) -> str | None:
        """Why the last reply did not end by itself."""
        if self._last.get("status") != "incomplete":
            return None
        return (self._last.get("incomplete_details") or {}).get("reason") or "max_output_tokens"

    def next_request(self) -> Json:
        return self.params | {"input": self._prompt + self._items}

    def add_turn(self, reply: Json) -> list[Json]:
        """Record what the model said, and return its tool calls."""
        self._items += reply["output"]
        if not reply["output"] and self._items and self._items[-1].get("role") in ENVIRONMENT_ROLES:
            # Otherwise the turn before would pass for this one.
            self._items.append({"type": "message", "role": "assistant", "content": ""})
        self._last = reply
        self.response_ids.append(reply.get("id", ""))
        self._usage = _add(self._usage, reply.get("usage") or {})
        return [item for item in reply["output"] if item.get("type") == "function_call"]

    def add_result(self, call: Json, output: ToolOutput) -> None:
        self._items.append({"type": "function_call_output", "call_id": call["call_id"], "output": output})

    def add_opening(self, opening: Opening) -> None:
        self.add_environment_turn(opening)
        if opening.starting_state:
            self._notes[STARTING_STATE] = opening.starting_state

    def add_environment_turn(self, turn: EnvironmentTurn) -> None:
        self._items += turn.messages
        if turn.consultations:
            self._notes.setdefault(CONSULTATIONS, []).extend(each.model_dump() for each in turn.consultations)
        if turn.ended:
            self.note_ending()

    def note_ending(self) -> None:
        """The environment has ended the episode, so the model owes no reply to whatever stands last."""
        self._notes[ENDED_BY_ENVIRONMENT] = True

    def response(self) -> Json:
        """The last reply, with every turn's items and the sum of their usage."""
        return self._last | {"output": self._items, "usage": self._usage or None, **self._notes}


def _add(total: Any, more: Any) -> Any:
    if isinstance(total, dict) and isinstance(more, dict):
        return total | {name: _add(total.get(name), value) for name, value in more.items()}
    return total + more if isinstance(total, int | float) and isinstance(more, int | float) else more
