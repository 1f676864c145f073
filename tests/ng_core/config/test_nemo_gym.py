"""The real NeMo Gym's config files, read without starting anything."""

from pathlib import Path

import pytest

from ng_core.config.fingerprint import server_fingerprint
from ng_core.config.load import load_config
from ng_core.config.nemo_gym.package import find_package
from tests.support.nemo_gym import config_of, nemo_gym_python
from tests.support.project import REPOSITORY

pytestmark = [pytest.mark.catalogues, pytest.mark.timeout(900)]
MOCK = "responses_api_models/mock_model/configs/mock_model.yaml"


@pytest.fixture(scope="module")
def package():
    return find_package(str(nemo_gym_python()))


@pytest.fixture
def load(project, package):
    def load(*files, more=(), python=package.python):
        setting = [f"+nemo_gym_python={python}"] if python else []
        return load_config([f"+config_paths=[{','.join([*files, MOCK])}]", *setting, *more])

    return load


def messages(config):
    return [problem.message for problem in config.errors]


@pytest.mark.parametrize("in_our_checkout", [False, True])
def test_its_server_wins_over_ours_only_with_the_setting(load, package, monkeypatch, in_our_checkout):
    if in_our_checkout:
        monkeypatch.chdir(REPOSITORY)
    rows = "resources_servers/mcqa/data/example.jsonl"
    theirs = load(config_of("mcqa"), more=["+mcqa.grading_mode=lenient_boxed", f"+input_jsonl_fpath={rows}"])
    assert theirs.errors == []
    assert theirs.servers["mcqa"].source.name == "nemo_gym"
    assert theirs.servers["mcqa"].valid.fields_for_nemo_gym()["grading_mode"] == "lenient_boxed"
    assert theirs.settings.input_jsonl_fpath == str(package.root / rows)
    assert load(config_of("mcqa"), python=None).servers["mcqa"].source.name == "mcqa"


def test_a_users_file_means_ours_where_we_have_the_name_and_else_theirs(project, load):
    blocks = {name: {"resources_servers": {name: {"entrypoint": "app.py"}}} for name in ("mcqa", "calendar")}
    project.write("mine.yaml", blocks)
    config = load("mine.yaml")
    assert config.errors == []
    assert [config.servers[name].source.name for name in blocks] == ["mcqa", "nemo_gym"]


def test_a_file_may_name_the_interpreter(project, load, package):
    project.write("env.yaml", {"nemo_gym_python": "${oc.env:NO_SUCH_VARIABLE," + str(package.python) + "}"})
    assert load(config_of("calendar"), python=None).errors == []


def test_a_validation_set_counts_once_it_has_been_downloaded(project, load):
    def kinds():
        entries = load(config_of("mcqa")).servers["mcqa_simple_agent"].launch_fields()["datasets"]
        return {entry["type"]: Path(entry["jsonl_fpath"]).exists() for entry in entries}

    assert kinds() == {"train": False, "example": True}
    project.write("resources_servers/mcqa/data/validation.jsonl", [{"prompt": "A or B?"}])
    assert kinds() == {"train": False, "validation": True, "example": True}


def test_its_judge_is_a_reference_to_one_of_our_models(load):
    assert messages(load(config_of("abstention")))[0].startswith("there is no server 'genrm_model'")
    config = load(config_of("abstention"), more=["+abstention.judge_model_server=policy_model"])
    assert config.errors == []
    assert config.servers["abstention"].references == ["policy_model"]


def test_its_own_fields_decide_whether_a_run_resumes(load):
    def fingerprint(*more):
        config = load(config_of("mcqa"), more=more)
        return server_fingerprint(config.servers["mcqa"], config).values

    assert fingerprint("+mcqa.call_timeout=5") == fingerprint() != fingerprint("+mcqa.grading_mode=lenient_boxed")


def test_its_secrets_are_masked(load):
    config = load(config_of("mcqa"), more=["+mcqa.judge_api_key=sk-never-shown"])
    assert "sk-never-shown" not in str(config.public)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (config_of("critpt"), "does not play NeMo Gym's agent 'critpt_agent'"),
        (config_of("xstest"), "does not run NeMo Gym's model server 'local_vllm_model'"),
        (config_of("nemo_user_sim"), "does not play NeMo Gym's environment server 'nemo_user_sim'"),
        ("benchmarks/gpqa/config.yaml", "does not read NeMo Gym's `_inherit_from`"),
        (config_of("wordle"), "wordle needs the file data/guesses.txt"),
        (config_of("genrm_compare"), "genrm_compare scores a group of rollouts together"),
        (config_of("ether0"), "ether0 clones a repository and runs its code; to allow that, set `trusted: true`"),
    ],
)
def test_what_cannot_run_is_refused_by_name(load, file, message):
    assert any(message in each for each in messages(load(file))), messages(load(file))


def test_a_server_that_downloads_may_be_trusted(load):
    assert load(config_of("bird_sql"), more=["+bird_sql_resources_server.trusted=true"]).errors == []


def test_the_models_code_is_not_run_without_a_sandbox(load, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "without bubblewrap would do so outside a sandbox" in messages(load(config_of("math_with_code")))[0]


def test_the_interpreter_is_checked_and_asked_for(load, package):
    assert messages(load(python="no/python")) == ["there is no interpreter at 'no/python'"]
    assert "NeMo Gym is not installed for" in messages(load(python=REPOSITORY / ".venv/bin/python"))[0]
    without = load(str(package.root / config_of("mcqa")), python=None)
    assert any("pass +nemo_gym_python=PATH" in each for each in messages(without))
