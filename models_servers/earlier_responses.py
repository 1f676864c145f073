"""The responses that a `previous_response_id` can name. No I/O."""

from collections import OrderedDict
from typing import NamedTuple

from ng_core.jsontext import Json, dumps, loads
from ng_core.protocol.responses import as_items

MAX_BYTES = 64 * 2**20
# What Python needs to keep one, beside its items.
_OVERHEAD = 512


class _Stored(NamedTuple):
    previous_id: str | None
    # Its request's own input and then its output, as JSON.
    items: bytes


class EarlierResponses:
    """Each belongs to an owner, and no other finds it. Those that were used longest ago make room for new ones."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._stored = OrderedDict[tuple[str, str], _Stored]()
        self._bytes_left = max_bytes

    def add(self, owner: str, request: Json, response: Json) -> None:
        key = (owner, response["id"])
        self._forget(key)
        stored = _Stored(request.get("previous_response_id"), dumps(as_items(request["input"]) + response["output"]))
        self._stored[key] = stored
        self._bytes_left -= len(stored.items) + _OVERHEAD
        while self._bytes_left < 0:
            self._forget(next(iter(self._stored)))

    def conversation(self, owner: str, response_id: str) -> list[Json] | None:
        """All items up to the end of that response. None unless every one of them is still here."""
        # By id, because a provider that gives two responses the same one could make a circle.
        chain: dict[str, _Stored] = {}
        wanted: str | None = response_id
        while wanted is not None:
            if wanted in chain or (stored := self._stored.get((owner, wanted))) is None:
                return None
            self._stored.move_to_end((owner, wanted))
            chain[wanted] = stored
            wanted = stored.previous_id
        return [item for stored in reversed(chain.values()) for item in loads(stored.items)]

    def _forget(self, key: tuple[str, str]) -> None:
        if stored := self._stored.pop(key, None):
            self._bytes_left += len(stored.items) + _OVERHEAD
