"""What tools and verifiers return, as text and JSON. No I/O."""

import json
import math
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from ng_core.config.tree import leaves
from ng_core.environment import Verdict
from ng_core.jsontext import Json, dumps
from ng_core.protocol.conversation import ENVIRONMENT_ROLES
from ng_core.protocol.errors import describe_invalid
from ng_core.protocol.rows import OUTPUT_FIELDS
from ng_core.rewards import checked_parts, weighted_reward

_NOT_FOR_VERDICTS = OUTPUT_FIELDS - {"reward"} | {"responses_create_params", "agent_ref"}


def tool_result(result: Any) -> str | bytes:
    if isinstance(result, str):
        return result
    plain = _plain(result)
    data = dumps(plain)
    # orjson writes infinity and NaN as null.
    if b"null" in data and any(
        isinstance(value, float) and not math.isfinite(value) for _, value in leaves({"": plain})
    ):
        return json.dumps(plain, separators=(",", ":"), ensure_ascii=False)
    return data


def verdict_fields(result: Any, weights: Mapping[str, float]) -> Json:
    try:
        verdict = result if isinstance(result, Verdict) else Verdict.model_validate({"reward": _number(result)})
    except ValidationError as error:
        raise TypeError(f"it must return a Verdict or a finite number: {describe_invalid(error)}") from None
    fields = dict(verdict)
    if taken := fields.keys() & _NOT_FOR_VERDICTS:
        raise TypeError(f"a Verdict can't have a field named '{min(taken)}'")
    if "rewards" in fields and "reward" not in verdict.model_fields_set:
        fields["reward"] = weighted_reward(checked_parts(fields["rewards"]), weights)
    return {name: _plain(value) for name, value in fields.items()}


def with_turn_rewards(verdict: Json, by_turn: dict[int, float], turns: int) -> Json:
    """The verdict's own reward goes to the last turn, and the rollout's is the sum."""
    if "turn_rewards" in verdict:
        raise TypeError("give turns their rewards either with reward_turn() or as a Verdict's turn_rewards")
    turn_rewards = [by_turn.get(turn, 0.0) for turn in range(1, max(turns, *by_turn) + 1)]
    turn_rewards[-1] += verdict["reward"]
    return verdict | {"reward": math.fsum(turn_rewards), "turn_rewards": turn_rewards}


def environment_messages(said: Any) -> list[Json]:
    """What `opening_turn` or `user_turn` has returned, as items of a response."""
    if said is None:
        return []
    messages = [{"role": "user", "content": said}] if isinstance(said, str) else said
    if not (isinstance(messages, list | tuple) and messages and all(isinstance(m, Mapping) for m in messages)):
        raise TypeError("it must return text, None, or a list of one or more messages with 'role' and 'content'")
    items = []
    for message in messages:
        role = message.get("role")
        content = message.get("content")
        if role not in ENVIRONMENT_ROLES:
            raise TypeError(f"a message's role must be one of {', '.join(ENVIRONMENT_ROLES)}, not {role!r}")
        if not _is_text(content):
            raise TypeError("a message's content must be text, or a list of parts of the type input_text")
        items.append({"type": "message", "role": role, "content": _plain(content)})
    return items


def _is_text(content: Any) -> bool:
    if not isinstance(content, list):
        return isinstance(content, str)
    texts = (isinstance(part, dict) and part.get("type") == "input_text" and part.get("text") for part in content)
    return all(isinstance(text, str) for text in texts)


def _number(result: Any) -> Any:
    return None if isinstance(result, str | bytes) else result


def _plain(value: Any) -> Any:
    """JSON values for models, dataclasses, dates and arrays. Text is left alone, lone surrogates included."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, dict):
        return {str(key): _plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    if isinstance(value, BaseModel):
        return _plain(value.model_dump())
    return _plain(value.tolist()) if hasattr(value, "tolist") else to_jsonable_python(value)
