"""The traces that are open on a model server, and the signed URLs that lead into them."""

import contextlib
import hmac
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from models_servers.earlier_responses import EarlierResponses
from ng_core.busy_clock import BusyClock
from ng_core.jsontext import Json
from ng_core.leases import Leases
from ng_core.protocol.episode import Exchange, TraceOptions, lineage
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, state_lost
from ng_core.protocol.prompt import Prompt
from ng_core.protocol.rollout import Rollout


@dataclass(frozen=True)
class TracedPrompt(Prompt):
    """A prompt with its place in the rollout's trace."""

    # The traced exchange that it extends, how many ids that one accounts for, and the conversation's digest.
    parent: int | None = None
    inherited: int = 0
    digest: bytes = b""


@dataclass
class OpenTrace:
    rollout: Rollout
    limits: TraceOptions
    signature: str = field(default_factory=lambda: secrets.token_hex(16))
    calls: BusyClock = field(default_factory=BusyClock)
    exchanges: list[Exchange] = field(default_factory=list)
    # Exchanges with their replies' marks, by the digest of the conversation up to and including the reply.
    _by_conversation: dict[bytes, dict[int, set[str]]] = field(default_factory=dict)
    fault: Json | None = None
    last_error: Json | None = None
    # Why calls got no reply, by the hash of their bodies, or of their prompts if refused. A later reply takes one out.
    unanswered: dict[int, Json] = field(default_factory=dict)
    # How many prompts were too long, and how many of those the agent has got past with a later call.
    overflows: int = 0
    overflows_passed: int = 0
    # In the shape of whichever API was called.
    replies: list[Json] = field(default_factory=list)
    sampling: list[Json] = field(default_factory=list)
    last_request: Json = field(default_factory=dict)
    earlier_responses: EarlierResponses = field(default_factory=EarlierResponses)
    # Numbers the samples, so that each gets its own seed.
    next_sample_number: Callable[[], int] = field(default_factory=lambda: itertools.count().__next__)

    @property
    def path(self) -> str:
        return f"/rollouts/{self.rollout.id}~{self.signature}"

    def add(self, exchange: Exchange, digests: Iterable[bytes] = (), reply: Json | None = None) -> None:
        self.exchanges.append(exchange)
        for digest in digests:
            known = self._by_conversation.get(digest, {})
            self._by_conversation[digest] = known | {len(self.exchanges) - 1: _marks(reply or {})}

    def find(self, digest: bytes, reply: Json) -> int | None:
        """The exchange that a conversation repeats. None also if several with different ids fit it equally."""
        if not (known := self._by_conversation.get(digest)):
            return None
        fit = {index: len(marks & _marks(reply)) for index, marks in known.items()}
        best = [index for index in fit if fit[index] == max(fit.values())]
        is_ambiguous = len(best) > 1 and len({tuple(self.ids_through(index)) for index in best}) > 1
        return None if is_ambiguous else best[-1]

    def ids_through(self, index: int) -> list[int]:
        ids: list[int] = []
        for at in lineage(self.exchanges, index):
            ids += self.exchanges[at].added_ids + self.exchanges[at].sampled_ids
        return ids

    def prompt_through(self, index: int) -> Prompt:
        pictures = [picture for at in lineage(self.exchanges, index) for picture in self.exchanges[at].pictures]
        return Prompt(self.ids_through(index), pictures=pictures)


def _marks(reply: Json) -> set[str]:
    """What tells apart replies that say the same, if the client has kept it."""
    thought = reply.get("reasoning_content") or reply.get("reasoning") or ""
    return {str(call.get("id")) for call in reply.get("tool_calls") or ()} | {str(thought).strip()} - {""}


class Traces:
    def __init__(self, lease: float) -> None:
        self.open = Leases[OpenTrace](lease)

    def get(self, rollout_id: str) -> OpenTrace:
        """An open trace, with its lease renewed."""
        if (trace := self.open.renew(rollout_id)) is None:
            message = "this rollout's trace is not open: it was closed, its lease ran out or the server restarted"
            raise state_lost(message)
        return trace

    def signed(self, rollout_id: str, signature: str) -> OpenTrace:
        known = self.open.peek(rollout_id)
        if known and not (signature.isascii() and hmac.compare_digest(signature, known.signature)):
            raise MeshError(ErrorType.UNAUTHORIZED, "the signature in this rollout URL is wrong")
        return self.get(rollout_id)

    @contextlib.contextmanager
    def running_a_call(self, trace: OpenTrace) -> Iterator[None]:
        trace.calls.begin()
        try:
            with self.open.in_use(trace.rollout.id):
                yield
        finally:
            trace.calls.end()
