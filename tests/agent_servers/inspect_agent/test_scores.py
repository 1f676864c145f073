from types import SimpleNamespace

import pytest

from agent_servers.inspect_agent.config import InspectConfig
from agent_servers.inspect_agent.scores import reward_of
from ng_core.protocol.errors import MeshError


def reward(value, reason=None, **fields):
    score = SimpleNamespace(value=value, reason=reason, explanation=None)
    return reward_of(score, "mine", InspectConfig(model_server="model", task="a/b", **fields))


@pytest.mark.parametrize(
    ("value", "fields", "expected"),
    [
        ("C", {}, 1),
        ("P", {}, 0.5),
        ("N", {"reason": "refusal"}, 0),
        ("Yes", {}, 1),
        (False, {}, 0),
        ("-2.5", {}, -2.5),
        ({"only": "C"}, {}, 1),
        ({"a": "C", "b": 0.25}, {"score_key": "b"}, 0.25),
        ("good", {"score_values": {"good": 3}}, 3),
        ("I", {"score_values": {"I": -1}}, -1),
    ],
)
def test_a_known_score_is_its_reward(value, fields, expected):
    assert reward(value, **fields) == expected


@pytest.mark.parametrize(
    ("value", "fields"),
    [
        *((value, {}) for value in ("good", "c", "", "nan", float("nan"), float("inf"), [1], {}, {"a": None})),
        ({"a": 1, "b": 1}, {}),
        ({"a": 1}, {"score_key": "b"}),
        (1, {"score_key": "b"}),
        (0, {"reason": "grader_failed"}),
    ],
)
def test_any_other_score_is_no_reward(value, fields):
    with pytest.raises(MeshError):
        reward(value, **fields)
