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
from ng_core.pictures import check_data_url, is_picture, part_of
from ng_core.protocol.conversation import ENVIRONMENT_ROLES
from ng_core.protocol.errors import describe_invalid
from ng_core.protocol.rows import OUTPUT_FIELDS
from ng_core.rewards import checked_parts, weighted_reward

_NOT_FOR_VERDICTS = OUTPUT_FIELDS - {"reward"} | {"responses_create_params", "agent_ref"}
_NO_CONTENT = "content must be text, or a list of texts, pictures and parts of the types input_text and input_image"


def tool_result(result: Any) -> str | bytes | list[Json]:
    """Return text, JSON in bytes, or the parts of a result with pictures."""
    if isinstance(result, str):
        return result
    if _has_pictures(result):
        return _parts(result)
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
    messages = [{"role": "user", "content": said}] if isinstance(said, str) or _has_pictures(said) else said
    if not (isinstance(messages, list | tuple) and messages and all(isinstance(m, Mapping) for m in messages)):
        raise TypeError("it must return text, None, or a list of one or more messages with 'role' and 'content'")
    items = []
    for message in messages:
        role = message.get("role")
        content = message.get("content")
        if role not in ENVIRONMENT_ROLES:
            raise TypeError(f"a message's role must be one of {', '.join(ENVIRONMENT_ROLES)}, not {role!r}")
        items.append(
            {"type": "message", "role": role, "content": content if isinstance(content, str) else _parts(content)}
        )
    return items


def _has_pictures(value: Any) -> bool:
    """Only objects count. A dict or a text that looks like a picture may be what the model has written."""
    return any(map(is_picture, value)) if isinstance(value, list | tuple) else is_picture(value)


def _parts(content: Any) -> list[Json]:
    if is_picture(content):
        return [part_of(content)]
    if not isinstance(content, list | tuple):
        raise TypeError(_NO_CONTENT)
    return [_part(member) for member in content]


def _part(member: Any) -> Json:
    if isinstance(member, str):
        return {"type": "input_text", "text": member}
    if is_picture(member):
        return part_of(member)
    kind = member.get("type") if isinstance(member, dict) else None
    if kind == "input_image" and isinstance(member.get("image_url"), str):
        check_data_url(member["image_url"])
    elif not (kind == "input_text" and isinstance(member.get("text"), str)):
        raise TypeError(_NO_CONTENT)
    return {name: _plain(value) for name, value in member.items()}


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
    if is_picture(value):
        raise TypeError("a picture must stand alone or in a list with texts, not inside another value")
    if isinstance(value, BaseModel):
        return _plain(value.model_dump())
    return _plain(value.tolist()) if hasattr(value, "tolist") else to_jsonable_python(value)
