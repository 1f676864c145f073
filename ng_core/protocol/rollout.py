"""One attempt at a rollout, as it travels from server to server."""

import secrets
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from ng_core.protocol.headers import ROLLOUT_ID, ROLLOUT_SEED


@dataclass(slots=True)
class Rollout:
    """The id is `<run>.<attempt>`. Model servers count tokens by its first part."""

    id: str
    seed: str | None = None
    # NeMo Gym's servers keep their sessions in cookies: one jar for each server.
    cookies: dict[str, dict[str, str]] = field(default_factory=dict)
    # Seconds in calls to each server, with those for `/verify` apart.
    waited: dict[str, float] = field(default_factory=dict)
    # How many replies the model has given, and whether an environment has said that it gets no further turn.
    turn: int = 0
    ended: bool = False
    # Whether the tool that was called last has answered with a list of parts.
    got_parts: bool = False

    @classmethod
    def of_request(cls, headers: Mapping[str, str]) -> "Rollout":
        return cls(headers.get(ROLLOUT_ID) or f"direct.{secrets.token_hex(12)}", headers.get(ROLLOUT_SEED))

    @property
    def run(self) -> str:
        return self.id.partition(".")[0]

    def replica(self, count: int) -> int:
        return zlib.crc32(self.id.encode()) % count if count > 1 else 0

    def headers(self) -> dict[str, str]:
        return {ROLLOUT_ID: self.id, ROLLOUT_SEED: self.seed} if self.seed else {ROLLOUT_ID: self.id}
