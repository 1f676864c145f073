"""Which sampled tokens each of rLLM's trajectories gets."""

import pytest

from agent_servers.rllm import RllmEpisode, read_episode
from ng_core.protocol.episode import Exchange, Trace
from ng_core.protocol.errors import MeshError


def exchange(number, prompt, sampled):
    draw = {"response_id": f"r{number}", "temperature": 1, "top_p": 1, "top_k": None, "choice": 0, "parent": None}
    return Exchange(**draw, added_ids=prompt, sampled_ids=sampled, logprobs=[-number], versions=[0])


TRACE = Trace(has_tokens=True, exchanges=[exchange(0, [1], [7]), exchange(1, [1], [7]), exchange(2, [2], [7])])


def claimed(*steps_of_each):
    episode = RllmEpisode(trajectories=[{"reward": 1, "steps": steps} for steps in steps_of_each])
    trajectories = read_episode(episode, TRACE).episode(TRACE).trajectories
    return [[turn.response_id for turn in trajectory.turns] for trajectory in trajectories]


def test_equal_replies_are_told_apart_by_their_prompts_and_then_taken_in_turn():
    judge, solver = (
        {"model_output": {"prompt_ids": [2], "completion_ids": [7]}},
        {"prompt_ids": [1], "response_ids": [7]},
    )
    assert claimed([judge], [solver], [solver]) == [["r2"], ["r0"], ["r1"]]


def test_a_response_id_claims_too_and_what_is_unclaimed_carries_no_loss():
    assert claimed([{"info": {"response_id": "r1"}}]) == [["r1"]]


@pytest.mark.parametrize("steps", [[], [{"model_response": "text alone"}]])
def test_a_single_trajectory_without_ids_claims_all(steps):
    assert claimed(steps) == [["r0", "r1", "r2"]]


@pytest.mark.parametrize("steps", [[[{"response_ids": [8]}]], [[{}], [{}]], [[], []]])
def test_tokens_are_never_guessed(steps):
    with pytest.raises((MeshError, ValueError), match=r"did not sample|neither completion ids|whose tokens"):
        claimed(*steps)
