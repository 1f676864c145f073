"""What is listed as runnable, and the rewards that NeMo Gym has recorded for its own examples."""

import json
import subprocess
import sys

import pytest

from benchmarks import isolation
from benchmarks.nemo_gym.trial import Outcome
from resources_servers.nemo_gym.catalogue import runnable_configs
from tests.support.nemo_gym import config_of, nemo_gym_python
from tests.support.project import REPOSITORY

REPLAYED = """
    arc_agi bunsenbench_chemistry_mcq calendar circle_click citation_if equivalence_rule example_multi_step
    example_session_state_mgmt example_single_tool_call example_tool_call_multireward format_verification
    generative_reward_model gpqa_diamond gui_coordinate imo_gradingbench math_proof_judgement proof_genselect ragtruth
    reasoning_gym structeval swe_pivot mrcr ruler2 xlam_fc terminal_multi_harness
    single_step_tool_use_with_argument_comparison example_multi_turn_gymnasium
"""


def sweep(python, *arguments):
    if obstacle := isolation.obstacle():
        pytest.skip(f"NeMo Gym may start Ray, so it runs in a network namespace: {obstacle}")
    command = [sys.executable, "-m", "benchmarks.nemo_gym", python, *arguments]
    lines = subprocess.run(command, cwd=REPOSITORY, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return [Outcome(**json.loads(line)) for line in lines]


@pytest.mark.catalogues
@pytest.mark.timeout(900)
def test_the_list_leaves_out_what_is_refused_or_lacks_a_package():
    listed = {entry.path: entry for entry in runnable_configs(str(nemo_gym_python()))}
    assert listed[config_of("abstention")].models == ("genrm_model", "policy_model")
    assert listed.keys() >= {config_of("mcqa"), config_of("blackjack"), config_of("swe_pivot")}
    assert listed.keys().isdisjoint({config_of("ether0"), config_of("critpt"), config_of("ruler2")})


@pytest.mark.catalogues
@pytest.mark.timeout(900)
def test_each_protocol_gives_the_recorded_rewards():
    servers = ["xlam_fc", "example_multi_turn_gymnasium", "single_step_tool_use_with_argument_comparison"]
    assert [outcome.server for outcome in sweep(nemo_gym_python(), *servers) if outcome.replays] == servers


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_all_of_its_servers(tmp_path):
    outcomes = sweep(nemo_gym_python("nemo_gym_all"), "--page", tmp_path / "page.md")
    replayed = {outcome.server for outcome in outcomes if outcome.replays}
    assert len(outcomes) == 143
    assert sum(outcome.runs for outcome in outcomes) >= 60
    assert len(replayed) >= 32
    assert replayed >= set(REPLAYED.split())
