"""The traces that are open on a model server, and the signed URLs that lead into them."""

import hmac
import itertools
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ng_core.episode import Exchange, Limits, lineage
from ng_core.errors import MeshError
from ng_core.jsontext import Json
from ng_core.rollout import Rollout


@dataclass
class OpenTrace:
    rollout: Rollout
    limits: Limits
    signature: str = field(default_factory=lambda: secrets.token_hex(16))
    last_used: float = field(default_factory=time.monotonic)
    calls_running: int = 0
    exchanges: list[Exchange] = field(default_factory=list)
    # Finds an exchange by the digest of the conversation up to and including its reply.
    by_conversation: dict[bytes, int] = field(default_factory=dict)
    fault: Json | None = None
    # Numbers the samples, so that each gets its own seed.
    next_draw: Callable[[], int] = field(default_factory=lambda: itertools.count().__next__)

    @property
    def path(self) -> str:
        return f"/rollouts/{self.rollout.id}~{self.signature}"

    def ids_through(self, index: int) -> list[int]:
        path = (self.exchanges[at] for at in lineage(self.exchanges, index))
        return [id for exchange in path for part in (exchange.added_ids, exchange.sampled_ids) for id in part]


class Traces:
    def __init__(self, lease: float) -> None:
        self.lease = lease
        self.open: dict[str, OpenTrace] = {}

    def get(self, rollout_id: str) -> OpenTrace:
        """An open trace, with its lease renewed."""
        if (trace := self.open.get(rollout_id)) is None:
            message = "this rollout's trace is not open: it was closed, its lease ran out or the server restarted"
            raise MeshError("state_lost", message, status=410, retryable=True)
        trace.last_used = time.monotonic()
        return trace

    def signed(self, rollout_id: str, signature: str) -> OpenTrace:
        known = self.open.get(rollout_id)
        if known and not hmac.compare_digest(signature, known.signature):
            raise MeshError("unauthorized", "the signature in this rollout URL is wrong", status=401)
        return self.get(rollout_id)

    def expire(self) -> None:
        cutoff = time.monotonic() - self.lease
        self.open = {id: trace for id, trace in self.open.items() if trace.calls_running or trace.last_used > cutoff}
