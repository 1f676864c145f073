"""Reads the rewards out of an episode of verifiers, which counts whatever is missing as 0. No I/O."""

import math
from collections import defaultdict
from statistics import fmean
from typing import Any

from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError

_TERMINATIONS = {
    "max_turns": "max_turns_exceeded",
    "max_input_tokens": "max_prompt_length_exceeded",
    "max_total_tokens": "max_prompt_length_exceeded",
    "max_output_tokens": "max_response_length_exceeded",
}


def read_episode(episode: Any, policy_seats: list[str], response_ids: dict[str, list[str]]) -> Json:
    """The episode in rLLM's form, whose reward is its last trajectory's. That is the first of the policy's seats."""
    _check_completed(episode)
    traces = [
        trace
        for seat in reversed(policy_seats)
        for trace in episode.by_agent.get(seat, ())
        if trace.num_turns or seat == policy_seats[0]
    ]
    if not traces:
        raise MeshError(ErrorType.MODEL_NOT_CALLED, "the episode ended before the policy had a turn")
    trajectories = [
        {
            "name": trace.agent.name if len(policy_seats) > 1 else "policy",
            "reward": _reward_of(trace),
            "steps": [{"info": {"response_id": id}} for id in response_ids[trace.id]],
        }
        for trace in traces
    ]
    return {
        "trajectories": trajectories,
        "termination_reason": _TERMINATIONS.get(traces[-1].stop_condition, "env_done"),
        "metrics": _metrics(traces, by_seat=len(policy_seats) > 1),
    }


def _check_completed(episode: Any) -> None:
    for trace in episode.traces:
        if trace.is_timeout:
            raise MeshError(ErrorType.TIMEOUT, f"the seat '{trace.agent.name}' stopped with {trace.stop_condition}")
    if episode.ok:
        return
    # A seat's error comes first, because the environment's own often only follows from it.
    errors = [*(trace.last_error for trace in episode.traces if not trace.ok), episode.last_error]
    cause = next((f"{error.type}: {error.message}" for error in errors if error), "the episode has failed")
    raise MeshError(ErrorType.TIMEOUT if episode.is_timeout else ErrorType.ENVIRONMENT_ERROR, cause)


def _reward_of(trace: Any) -> float:
    if not trace.rewards:
        raise MeshError(ErrorType.NO_SCORE, f"the environment gave the seat '{trace.agent.name}' no reward")
    for name, reward in trace.rewards.items():
        if reward is None or not math.isfinite(reward.value):
            raise MeshError(ErrorType.NO_SCORE, f"the reward '{name}' was skipped, or is not a finite number")
    return float(trace.reward)


def _metrics(traces: list[Any], *, by_seat: bool) -> dict[str, float]:
    values: dict[str, list[float]] = defaultdict(list)
    for trace in traces:
        prefix = f"{trace.agent.name}/" if by_seat else ""
        scores = {name: reward.score for name, reward in trace.rewards.items()}
        for name, value in (trace.metrics | scores).items():
            if value is not None and math.isfinite(value):
                values[prefix + name].append(value)
    return {name: fmean(found) for name, found in values.items()}
