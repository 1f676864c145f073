import pytest
from pydantic import ValidationError

from ng_core.protocol.errors import MeshError
from resources_servers.reasoning_gym import pool
from resources_servers.reasoning_gym.config import ReasoningGymConfig


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"task": "sudoko"}, "did you mean sudoku"),
        ({"mix": [{"task": "propositional_logic"}]}, "copying a premise"),
        ({"task": "gcd", "mix": [{"task": "lcm"}]}, "either task"),
        ({"mix": [{"task": "lcm", "weight": 0}]}, "greater than 0"),
    ],
)
def test_what_is_refused(fields, message):
    with pytest.raises(ValidationError, match=message):
        ReasoningGymConfig(**fields)


def test_a_release_that_is_not_audited_is_refused(monkeypatch):
    monkeypatch.setattr(pool, "VERSION", "0.0.1")
    with pytest.raises(MeshError, match=r"pip install reasoning-gym==0\.0\.1"):
        pool.WorkerPool(ReasoningGymConfig())
