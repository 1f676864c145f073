"""What a trainer learns from: a model server's trace, and the episode that is made of it. No I/O."""

import base64
from collections.abc import Collection
from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    field_validator,
    model_validator,
)

from ng_core.jsontext import Json
from ng_core.protocol.apis.sampling import sampling_of
from ng_core.protocol.arrays import Arrays, pack, unpack
from ng_core.protocol.body import ErrorDetail
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.prompt import PlacedPicture
from ng_core.protocol.responses import ResponsesParams

# The largest top-k under which a trace records what could be drawn.
MAX_KEPT_TOKENS = 256


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Limits(Record):
    """One rollout's own limits, in tokens: on its first prompt, and on any prompt together with its reply."""

    max_prompt_tokens: PositiveInt | None = None
    max_sequence_tokens: PositiveInt | None = None


class TraceOptions(Limits):
    """The body that opens a trace."""

    # For the calls that leave them unset.
    sampling: Json = Field(default_factory=dict)

    @field_validator("sampling")
    @classmethod
    def _only_sampling(cls, settings: Json) -> Json:
        ResponsesParams.model_validate(settings)
        return sampling_of(settings)


class OpenedTrace(Record):
    # It goes before a model server's sampling routes, and needs no token.
    path: str
    lease: float
    has_tokens: bool
    # For how long in all this server's calls have had to wait for weights.
    paused_seconds: float
    # How many calls it has answered.
    replies: int = 0


class KeptTokens(Record):
    """Both lists have an entry for each sampled token."""

    ids: list[list[int]]
    # The log of the probability that those ids had together.
    log_masses: list[float]


class SamplingSettings(Record):
    """How a reply was sampled. Log-probs are after the grammar and temperature (raw at 0), before top-p and top-k."""

    response_id: str
    temperature: float
    top_p: float
    top_k: int | None
    # The request's own.
    seed: int | None = None
    # What the reply was held to, in llguidance's dialect of Lark.
    grammar: str | None = None
    # What top-p and top-k left to draw from, if they cut anything and that is known.
    kept: KeptTokens | None = Field(default=None, exclude_if=lambda kept: kept is None)


class Exchange(SamplingSettings):
    """One reply. Its prompt is all of its parent's ids, then `added_ids`, so a trace grows linearly."""

    choice: int
    parent: int | None
    added_ids: list[int]
    sampled_ids: list[int]
    logprobs: list[float]
    versions: list[int]
    # Those among `added_ids`, at their positions in the whole prompt.
    pictures: list[PlacedPicture] = Field(default_factory=list, exclude_if=lambda pictures: not pictures)


class Trace(Record):
    """A rollout's exchanges, each after its parent. Only a model that works on token ids records any."""

    has_tokens: bool
    exchanges: list[Exchange]
    # The first call that failed through no fault of the caller's.
    fault: ErrorDetail | None = None
    # Why the latest call got no reply, if it got none.
    last_error: ErrorDetail | None = None
    # A call that was turned away or given up, and has not been answered since.
    unanswered: ErrorDetail | None = None
    # Whether any prompt was too long, and whether no call that began after that has been answered.
    overflowed: bool = False
    ends_in_overflow: bool = False
    # For how long the model has been at work on it, whoever has called.
    model_seconds: float = 0
    # Only on request: each reply, as a response.
    replies: list[Json] = Field(default_factory=list)
    # With the replies: the sampling settings of each, and the request for the last.
    sampling: list[Json] = Field(default_factory=list)
    last_request: Json = Field(default_factory=dict)


class Turn(SamplingSettings):
    """A span of a sequence that carries loss."""

    start: int
    end: int
    # Its place in the trace. A branch's turns need not follow each other there.
    exchange: int = 0


class Sequence(Record):
    """Four lists of one length. Where the mask is 0, the log-prob is 0 and the version -1."""

    ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    versions: list[int]
    turns: list[Turn]
    pictures: list[PlacedPicture] = Field(default_factory=list, exclude_if=lambda pictures: not pictures)
    # The trainer adds these, and they do not travel.
    teacher_logprobs: list[float] | None = Field(default=None, exclude=True)


class Tokens(Record):
    type: Literal["tokens"] = "tokens"
    sequences: list[Sequence]


class BulkArray(Record):
    # As numpy names it.
    dtype: Annotated[str, Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64))$")]
    shape: Annotated[list[NonNegativeInt], Field(min_length=1)]


class Bulk(Record):
    """Arrays that are too large for JSON: the cameras', and the policy's own. The agent holds them until asked."""

    # The rollout's id, under which it holds them.
    rollout: str
    arrays: dict[str, BulkArray]


class BulkRows(Record):
    """The body of `/bulk`. The reply is the bytes of these rows, as they lie in memory."""

    trajectory: NonNegativeInt
    name: str
    first: NonNegativeInt
    count: PositiveInt


class Transitions(Record):
    """One environment's steps in a simulator. Its arrays have a row for each chunk of actions."""

    type: Literal["transitions"]
    # It is 2 with `bulk`.
    format_version: Literal[1, 2] = 1
    instruction: str
    # Of the weights that acted.
    versions: list[int]
    # A safetensors file in Base64.
    arrays: str
    bulk: Bulk | None = Field(default=None, exclude_if=lambda bulk: bulk is None)
    # The trainer keeps the arrays of `bulk` here, and they are never written.
    _fetched: Arrays = PrivateAttr(default_factory=dict)

    @classmethod
    def of(cls, arrays: Arrays, instruction: str, versions: list[int], bulk: Bulk | None = None) -> "Transitions":
        return cls(
            type="transitions",
            format_version=2 if bulk else 1,
            instruction=instruction,
            versions=versions,
            arrays=base64.b64encode(pack(arrays)).decode(),
            bulk=bulk,
        )

    @property
    def fetched(self) -> Arrays:
        return self._fetched

    def read(self) -> Arrays:
        """The arrays that the payload itself holds, which leaves out those of `bulk`."""
        return unpack(base64.b64decode(self.arrays))


class Trajectory(Record):
    role: str
    reward: FiniteFloat
    # What is learnt from in place of `reward`, which then is only reported.
    turn_rewards: list[FiniteFloat] | None = None
    # The environment's choice, for a trainer that makes none.
    turn_discount: Annotated[float, Field(ge=0, le=1)] = 1
    # None for a model that gives no token ids.
    payload: Tokens | Transitions | None
    # The trainer notes here whether a limit on tokens has ended its rollout.
    is_cut: bool = Field(default=False, exclude=True)

    @property
    def sequences(self) -> list[Sequence]:
        return self.payload.sequences if isinstance(self.payload, Tokens) else []

    @property
    def turns(self) -> list[Turn]:
        """In the order in which the model answered, which is that of `turn_rewards`."""
        turns = (turn for sequence in self.sequences for turn in sequence.turns)
        return sorted(turns, key=lambda turn: turn.exchange)

    @model_validator(mode="after")
    def _a_reward_for_each_turn(self) -> "Trajectory":
        if self.payload and self.turn_rewards is not None and len(self.turn_rewards) != len(self.turns):
            raise ValueError(f"turn_rewards has {len(self.turn_rewards)} values for {len(self.turns)} model turns")
        return self


class Episode(Record):
    trajectories: list[Trajectory]


def claim(trace: Trace, claims: list[Collection[str | int] | None]) -> list[Tokens | None]:
    """Each trajectory's tokens, given the response ids or exchange indexes that it claims, or None for all.

    A sampled token carries loss once, for its first claimant. Anywhere else it is only context.
    """
    if fault := trace.fault:
        raise fault.as_error()
    if not trace.has_tokens:
        return [None for _ in claims]
    unclaimed = dict(enumerate(trace.exchanges))
    known = {exchange.response_id for exchange in trace.exchanges} | unclaimed.keys()
    payloads: list[Tokens | None] = []
    for claimed in claims:
        if unknown := set(claimed or ()) - known:
            raise MeshError(ErrorType.BAD_CLAIM, f"the response '{unknown.pop()}' is not in this rollout's trace")
        mine = {at for at, one in unclaimed.items() if claimed is None or at in claimed or one.response_id in claimed}
        for index in mine:
            del unclaimed[index]
        sequences = []
        while mine:
            # Children follow their parents, so the last one is the end of a branch.
            path = lineage(trace.exchanges, max(mine))
            sequences.append(_sequence(trace.exchanges, path, mine))
            mine.difference_update(path)
        payloads.append(Tokens(sequences=sequences[::-1]))
    return payloads


def lineage(exchanges: list[Exchange], last: int) -> list[int]:
    """The indexes from the root down to `last`."""
    path = [last]
    while (parent := exchanges[path[-1]].parent) is not None:
        path.append(parent)
    return path[::-1]


def _sequence(exchanges: list[Exchange], path: list[int], with_loss: set[int]) -> Sequence:
    sequence = Sequence(ids=[], loss_mask=[], logprobs=[], versions=[], turns=[])
    for index in path:
        exchange = exchanges[index]
        has_loss = index in with_loss
        sequence.ids += exchange.added_ids + exchange.sampled_ids
        sequence.pictures += exchange.pictures
        context = len(exchange.added_ids) + (0 if has_loss else len(exchange.sampled_ids))
        sequence.loss_mask += [0] * context
        sequence.logprobs += [0.0] * context
        sequence.versions += [-1] * context
        if has_loss:
            draw = {name: getattr(exchange, name) for name in SamplingSettings.model_fields}
            sequence.turns.append(Turn(**draw, start=len(sequence.loss_mask), end=len(sequence.ids), exchange=index))
            sequence.loss_mask += [1] * len(exchange.sampled_ids)
            sequence.logprobs += exchange.logprobs
            sequence.versions += exchange.versions
    return sequence
