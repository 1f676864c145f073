"""A scored rollout as an agent holds it, before it is written as a row or as rLLM's episode. No I/O."""

from collections.abc import Collection
from dataclasses import dataclass

from pydantic import ValidationError

from ng_core.jsontext import Json
from ng_core.protocol.episode import Episode, Trace, Trajectory, claim
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, describe_invalid
from ng_core.protocol.rows import OUTPUT_FIELDS, VERDICT_FIELDS, keep_aside

REWARD_FIELDS = ("reward", "turn_rewards", "turn_discount")
_NOT_OF_A_VERDICT = OUTPUT_FIELDS | {*REWARD_FIELDS, "episode", "responses_create_params"}


@dataclass(frozen=True)
class Part:
    """A trajectory whose tokens are still in the trace."""

    role: str
    # It has the reward fields, and may have others.
    verdict: Json
    claims: Collection[str | int] | None
    # As others' code has told them, in rLLM's form.
    steps: list[Json] | None = None

    @property
    def rewards(self) -> Json:
        return {name: self.verdict[name] for name in REWARD_FIELDS if name in self.verdict}


@dataclass(frozen=True)
class Result:
    # `response`, `termination`, `reward` and the verifier's fields.
    fields: Json
    parts: list[Part]

    def added_to(self, row: Json) -> Json:
        for name, value in self.fields.items():
            if name in row and row[name] != value:
                keep_aside(row, name)
        scored = row | self.fields
        if further := [name for name in self.fields if name not in _NOT_OF_A_VERDICT]:
            scored[VERDICT_FIELDS] = further
        return scored

    def episode(self, trace: Trace) -> Episode:
        payloads = zip(self.parts, claim(trace, [part.claims for part in self.parts]), strict=True)
        try:
            return Episode(
                trajectories=[Trajectory(role=p.role, payload=tokens, **p.rewards) for p, tokens in payloads]
            )
        except ValidationError as error:
            raise MeshError(ErrorType.BAD_REPLY, describe_invalid(error)) from None
