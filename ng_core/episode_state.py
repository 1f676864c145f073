"""What an environment's methods note about their episode, for the server that hosts them. No I/O."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from ng_core.jsontext import Json, dumps
from ng_core.protocol.conversation import Consultation
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError

_SAVED_FIELDS = ("status", "incomplete_details", "output")


@dataclass(slots=True)
class EpisodeState:
    # Another environment scores this episode.
    lends_tools: bool = False
    # How many replies the model has given.
    turn: int = 0
    ended: bool = False
    # By the number of the turn, which counts from 1.
    rewards: dict[int, float] = field(default_factory=dict)
    # Where other models' replies go while a turn of the environment's is being made.
    recording: list[Consultation] | None = None
    # Where they come from while a saved conversation is being replayed.
    saved: list[Consultation] | None = None

    def record(self, request: Json, response: Json) -> None:
        if self.recording is not None:
            kept = {name: value for name, value in response.items() if name in _SAVED_FIELDS}
            self.recording.append(Consultation(request_digest=_digest(request), response=kept))

    def saved_reply_to(self, request: Json) -> Json:
        """Each saved reply is given once."""
        assert self.saved is not None
        digest = _digest(request)
        for index, consultation in enumerate(self.saved):
            if consultation.request_digest == digest:
                return self.saved.pop(index).response
        raise not_replayable("it asks a model something that the saved rollout has no reply to")


def digests_of_attributes(attributes: Mapping[str, object]) -> dict[str, str]:
    """Of those that hold plain data. They show whether a replay starts as the rollout did."""
    digests = {}
    for name, value in attributes.items():
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            digests[name] = hashlib.sha256(json.dumps(value, default=_sorted_set).encode()).hexdigest()[:16]
    return digests


def _sorted_set(value: object) -> list[object]:
    if not isinstance(value, set | frozenset):
        raise TypeError
    return sorted(value)


def not_replayable(reason: str) -> MeshError:
    message = f"the environment can't replay this conversation: {reason}. Collect it again, with simple_agent"
    return MeshError(ErrorType.NOT_REPLAYABLE, message)


def _digest(request: Json) -> str:
    return hashlib.sha256(dumps(request)).hexdigest()[:16]
