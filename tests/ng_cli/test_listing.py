import json
import re
import shlex

import pytest

from tests.support.nemo_gym import nemo_gym_python
from tests.support.project import REPOSITORY

pytestmark = [pytest.mark.catalogues, pytest.mark.timeout(900)]
MOCK = {"policy_model": {"responses_api_models": {"mock_model": {"replies": ["[1]"]}}}}


def commands_in(listing):
    return dict(re.findall(r"^(\S+) +(ng_collect_rollouts .*)$", listing, re.MULTILINE))


@pytest.mark.slow
def test_the_listed_commands_run(project):
    listing = project.run("ng_list", f"+nemo_gym_python={nemo_gym_python()}").stdout
    commands = commands_in(listing)
    for catalogue, least in {"rollmesh": 10, "reasoning_gym": 100, "textarena": 60, "nemo_gym": 30}.items():
        assert sum(name.startswith(f"{catalogue}/") for name in commands) >= least
    assert re.search(r"^verifiers_agent .*rollmesh\[verifiers\]", listing.partition("Not ready:")[2], re.MULTILINE)

    assert str(REPOSITORY) in commands["rollmesh/mcqa"]

    project.write("env.yaml", MOCK)
    for name in ("rollmesh/example_recall", "reasoning_gym/chain_sum", "textarena/Mastermind-v0", "nemo_gym/mcqa"):
        project.run(*shlex.split(commands[name]), "+limit=2", "+overwrite=true")
        assert json.loads((project.folder / "results/rollouts_metrics.json").read_text())["scored"] == 2


def test_words_narrow_the_list(project):
    assert list(commands_in(project.run("ng_list", "Gym", "chain_sum").stdout)) == [
        "reasoning_gym/chain_sum",
        "reasoning_gym/decimal_chain_sum",
    ]
    assert "did you mean 'chain_sum'" in project.run("ng_list", "chainsum", status=2).stderr
