import pytest

from ng_core.protocol.errors import MeshError
from resources_servers.nemo_gym.bodies import their_row, verdict_in
from resources_servers.nemo_gym.hazards import hazard_of

ROW = {"responses_create_params": {"input": "Hi"}, "expected_answer": "4"}


@pytest.mark.parametrize(
    "mark",
    [
        {"mask_sample": True},
        {"failure_kind": "judge_failed"},
        {"_ng_failure_class": "infrastructure_error"},
        {"instance_config": {"mask_sample": True}},
    ],
)
def test_a_masked_result_is_no_score_even_if_the_row_had_the_mark(mark):
    with pytest.raises(MeshError) as raised:
        verdict_in(ROW | mark | {"reward": 0.0}, ROW | mark, "env")
    assert raised.value.type == "no_score"


def test_a_verdict_has_the_verifiers_fields_and_not_its_echo():
    result = ROW | {"response": {}, "reward": 1.0, "mask_sample": False, "failure_kind": None, "extracted_answer": "4"}
    assert verdict_in(result, ROW, "env") == {"reward": 1.0, "extracted_answer": "4"}


def test_parameters_that_nemo_gym_would_refuse_stay_behind():
    row = {"responses_create_params": {"input": "Hi", "seed": 1, "top_k": 5, "tools": None, "temperature": 0.5}}
    assert their_row(row) == {"responses_create_params": {"input": "Hi", "temperature": 0.5}}


def test_another_release_is_not_taken_for_harmless():
    assert hazard_of("mcqa", "0.7.0") is None
    assert "0.8.0" in hazard_of("mcqa", "0.8.0")
