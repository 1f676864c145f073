import pytest

from ng_core import ToolError
from ng_core.protocol.errors import MeshError
from resources_servers.openenv.actions import blame, mcp_result_text, mcp_tools, observation_text, require_hidden_fields
from resources_servers.openenv.app import OpenEnv
from resources_servers.openenv.config import OpenEnvConfig
from resources_servers.openenv.connection import Refusal

SCHEMA = {"properties": {"move": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("location", "value", "blamed"),
    [
        (["move"], "left", ToolError),
        ([], {"move": "left"}, ToolError),
        (["board"], "left", MeshError),
        # An observation may have a field of the same name.
        (["move"], None, MeshError),
    ],
)
def test_a_validation_error_is_the_models_only_if_it_is_about_the_action(location, value, blamed):
    refusal = Refusal(code="VALIDATION_ERROR", message="", errors=[{"loc": location, "msg": "bad", "input": value}])
    assert type(blame(refusal, {"move": "left"}, SCHEMA, None)) is blamed


@pytest.mark.parametrize(
    "observation",
    [
        {"error": {"error_type": "timeout", "message": "too slow"}},
        {"error": {"error_type": "transport_error", "message": "gone"}},
        {"result": {"content": [{"type": "image", "data": ""}]}},
    ],
)
def test_a_result_that_the_model_cannot_be_given_fails_the_rollout(observation):
    with pytest.raises(MeshError):
        mcp_result_text(observation, None)


def test_a_failed_listing_of_tools_is_not_taken_for_an_empty_one():
    with pytest.raises(MeshError, match="no database"):
        mcp_tools({"tools": [], "metadata": {"error": "no database"}})


def test_the_splits_share_no_seed_and_validation_does_not_move_with_the_training_size():
    def rows(split, **fields):
        return list(OpenEnv.generate_tasks(OpenEnvConfig(validation_reset_args={"split": "test"}, **fields), split))

    train = rows("train")
    validation = rows("validation")
    assert len({row["seed"] for row in train + validation}) == 1050
    assert validation == rows("validation", train_size=5)
    assert (train[0]["reset_args"], validation[0]["reset_args"]) == ({}, {"split": "test"})


def test_a_hidden_field_is_hidden_at_any_depth_and_a_misspelt_one_is_refused():
    observation = {"hint": "low", "secret": 7, "metadata": {"secret": 7}, "log": [{"secret": 7}]}
    assert observation_text(observation, ["secret"]) == '{"hint":"low","log":[{}]}'
    with pytest.raises(MeshError, match="did you mean 'secret'"):
        require_hidden_fields(observation, ["secert"])
