"""Turns a score of Inspect into a reward. Inspect itself counts a value that it does not know as 0. No I/O."""

import contextlib
import math
from typing import Any

from agent_servers.inspect_agent.config import InspectConfig
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_NOT_THE_MODELS_DOING = ("grader_failed", "scoring_failed", "excluded")


def check_scored(score: Any, scorer: str) -> None:
    if score.reason in _NOT_THE_MODELS_DOING or (isinstance(score.value, float) and math.isnan(score.value)):
        detail = ": ".join(filter(None, [score.reason, score.explanation]))[:500] or "its value is NaN"
        raise MeshError(ErrorType.NO_SCORE, f"the scorer '{scorer}' gave no score ({detail})")


def reward_of(score: Any, scorer: str, config: InspectConfig) -> float:
    if score is None:
        raise MeshError(ErrorType.NO_SCORE, f"the scorer '{scorer}' gave no score")
    check_scored(score, scorer)
    value = _chosen_part(score.value, scorer, config.score_key)
    if (reward := _number(value, config.score_values)) is None:
        hint = "; give it one in score_values" if isinstance(value, str) else ""
        raise MeshError(ErrorType.NO_SCORE, f"the score {value!r:.200} of '{scorer}' is not a known reward{hint}")
    return reward


def metrics_of(scores: dict[str, Any], config: InspectConfig) -> dict[str, float]:
    """The parts of all scores that are numbers, as `SCORER` or `SCORER/KEY`."""
    metrics = {}
    for scorer, score in scores.items():
        if score.reason in _NOT_THE_MODELS_DOING:
            continue
        parts = score.value if isinstance(score.value, dict) else {None: score.value}
        for key, value in parts.items():
            if (number := _number(value, config.score_values)) is not None:
                metrics[scorer if key is None else f"{scorer}/{key}"] = number
    return metrics


def _chosen_part(value: Any, scorer: str, key: str | None) -> Any:
    if not isinstance(value, dict):
        if key is not None:
            raise MeshError(ErrorType.NO_SCORE, f"the score of '{scorer}' has no parts, but score_key is '{key}'")
        return value
    parts = ", ".join(value)
    if key is None:
        if len(value) != 1:
            raise MeshError(ErrorType.BAD_CONFIG, f"the score of '{scorer}' has parts; set score_key to one of {parts}")
        return next(iter(value.values()))
    if key not in value:
        raise MeshError(ErrorType.NO_SCORE, f"the score of '{scorer}' has no part '{key}', only {parts}")
    return value[key]


def _number(value: Any, own_words: dict[str, float]) -> float | None:
    if isinstance(value, str):
        value = (_GRADES | own_words).get(value, _WORDS.get(value.lower(), value))
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    return None
