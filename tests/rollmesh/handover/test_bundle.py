"""What a run saves is checked here without starting a server."""

import shutil

import pytest

from ng_core.config.load import load_config
from ng_core.datasets.shards import files_matching
from ng_core.fingerprint import Fingerprint
from ng_core.scrubbing import Scrubber
from rollmesh.handover.bundle import Bundle, Recipe
from rollmesh.handover.of_training import TrainingHandover
from rollmesh.handover.provenance import command_without_secrets
from rollmesh.launch.layout import instances_of
from rollmesh.used_settings import TRAINING, names_in
from tests.support.project import REPOSITORY, mesh

ENVIRONMENT = """
from pathlib import Path
from ng_core import Environment, EnvironmentConfig

class Config(EnvironmentConfig):
    data: Path | None = None
    database: Path = Path('tasks.db')
    key_file: Path | None = None

class Mine(Environment):
    config: Config
    def verify(self, response): return 1
"""
MINE = {"mine": {"entrypoint": "env.py"}}
SAVED = "+config_paths=[run/run_config.yaml]"


def valid(*arguments):
    config = load_config(arguments)
    assert not config.errors, list(map(str, config.errors))
    return config


def servers_of(config):
    return {instance.process_name: instance for instance in instances_of(config)}


def save(project, *arguments):
    config = valid(*arguments or ["+config_paths=[mesh.yaml]"])
    folder = project.folder / "run"
    folder.mkdir(exist_ok=True)
    recipe = Recipe("ng_train", folder / "run_config.yaml", config.servers, names_in(TRAINING), {}, [])
    Bundle(config, servers_of(config), folder / "code", recipe).write(resuming=False)
    return config


def fingerprint_of(config):
    parts = {f"{key}.": server.fingerprint for key, server in servers_of(config).items()}
    return Fingerprint.of_parts(parts, config.scrub)


def saved_text(project):
    files = (project.folder / "run").rglob("*")
    return "".join(file.read_text() for file in files if file.is_file() and file.suffix != ".pyc")


def keep_only_the_run(project):
    for path in project.folder.iterdir():
        if path.name != "run":
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted(REPOSITORY.glob("configs/*.yaml")), ids=lambda file: file.name)
def test_shipped_configs_come_back_the_same(project, file, monkeypatch):
    monkeypatch.setattr("models_servers.tokens.config.hub_commit", lambda name, revision: "a" * 40)
    if load_config([f"+config_paths=[{file}]"]).errors:
        pytest.skip("it is a fragment")
    first = save(project, f"+config_paths=[{file}]")
    again = valid(SAVED)
    assert fingerprint_of(again).changes_from(fingerprint_of(first).values) == []
    assert again.placement == first.placement
    assert str(REPOSITORY) not in saved_text(project)


def test_programs_data_and_a_model_count_by_contents_and_not_by_place(project):
    project.write("env.py", ENVIRONMENT)
    project.write("tools/server.py", "import tool_helper")
    project.write("tools/tool_helper.py", "")
    project.write("tables/a/b.csv", "1")
    project.write("tasks.db", "1")
    project.write("run/weights/config.json", "{}")
    tools = {"own": {"command": "python", "args": ["tools/server.py"]}}
    model = {"transformers_model": {"model_name": "run/weights"}}
    project.write("mesh.yaml", mesh(model, {"mine": {"entrypoint": "env.py", "data": "tables", "mcp_servers": tools}}))
    stored = fingerprint_of(save(project)).values
    keep_only_the_run(project)
    assert fingerprint_of(valid(SAVED)).changes_from(stored) == []
    assert valid(SAVED).servers["env"].valid.database.read_text() == "1"
    assert (project.folder / "run/code/tools/tool_helper.py").exists()
    project.write("run/code/tables/a/b.csv", "2")
    assert "env.data has changed" in str(fingerprint_of(valid(SAVED)).changes_from(stored))


def test_a_models_commit_is_pinned(project, monkeypatch):
    monkeypatch.setattr("models_servers.tokens.config.hub_commit", lambda name, revision: revision or "a" * 40)
    project.write("mesh.yaml", mesh({"transformers_model": {"model_name": "owner/model"}}))
    stored = fingerprint_of(save(project)).values
    assert valid(SAVED).servers["model"].valid.revision == "a" * 40
    assert fingerprint_of(valid(SAVED)).changes_from(stored) == []
    assert fingerprint_of(valid(SAVED, "+model.revision=other")).changes_from(stored)


def test_the_layer_that_won_still_wins(project):
    trainer = {"trainer_server": {"policy_trainer": {"model_server": "model"}}}
    model = {"transformers_model": {"model_name": str(project.folder)}}
    project.write("mesh.yaml", mesh(model, trainer=trainer, max_steps=5, overwrite=True))
    save(project, "+config_paths=[mesh.yaml]", "+trainer.max_steps=7", "+env.replicas=2", "+env.num_workers=3")
    again = valid(SAVED)
    assert again.servers["trainer"].valid.max_steps == 7
    assert again.servers["env"].valid.replicas == 3
    assert not again.servers["trainer"].valid.overwrite


def test_no_secret_is_copied(project, monkeypatch):
    monkeypatch.setenv("OTHER_API_KEY", "canary-ambient-1")
    project.write("env.yaml", {"policy_api_key": "canary-config", "policy_base_url": "http://127.0.0.1:1/v1"})
    project.write(".env", "DB_PASSWORD=canary-dotenv-1")
    project.write("token.txt", "canary")
    project.write("mine.txt", "canary")
    project.write("tables/.env", "canary")
    project.write("settings.json", '{"api_key": "canary-beside-1", "size": 3}')
    code = """
import os
HERE = Path(__file__).resolve().parent
USED = ["canary-config", "canary-ambient-1", "canary-dotenv-1", "sk-canary0123456789abcdef"]
CLIENT = dict(api_key="canary-argument-1", url="https://me:canary-url-1@example.com")
FILES = [HERE / "token.txt", HERE / "env.yaml", HERE / ".env", os.path.join(os.path.dirname(__file__), "settings.json")]
secret = "apple"
"""
    project.write("env.py", ENVIRONMENT + code)
    environment = {"mine": {"entrypoint": "env.py", "data": "tables", "key_file": "mine.txt"}}
    project.write("mesh.yaml", mesh({"openai_model": {"model": "m"}}, environment))
    save(project)
    assert "canary" not in saved_text(project)
    assert 'secret = "apple"' in saved_text(project)
    assert '"size": 3' in saved_text(project)
    assert "tables is not copied into the run, because .env in it may hold a secret" in saved_text(project)
    assert valid(SAVED).servers["model"].valid.openai_api_key.get_secret_value() == "canary-config"


def test_each_secret_is_asked_for_by_name(project, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", "test")
    fields = {
        "model": "a test model",
        "base_url": "http://me:canary@127.0.0.1:1/v1",
        "api_key": "${oc.env:SERVICE_KEY}",
        "openai_default_headers": {"X-Team": "canary"},
    }
    project.write("mesh.yaml", mesh({"openai_model": fields}))
    first = save(project)
    assert "canary" not in saved_text(project)
    assert "model_base_url_secret, $SERVICE_KEY, model_openai_default_headers_X_Team_secret\n" in saved_text(project)
    assert len(load_config([SAVED]).errors) == 2
    again = valid(SAVED, "+model_base_url_secret=canary", "+model_openai_default_headers_X_Team_secret=canary")
    assert again.servers["model"].valid == first.servers["model"].valid


def test_large_data_stays_where_it_is(project):
    project.write("env.py", ENVIRONMENT)
    data = project.write("table.csv", "1,2,3")
    project.write("mesh.yaml", mesh(resources={"mine": {"entrypoint": "env.py", "data": "table.csv"}}))
    save(project, "+config_paths=[mesh.yaml]", "+max_copy_bytes=4")
    assert valid(SAVED).servers["env"].valid.data == data
    assert "table.csv is not copied into the run, because it would pass max_copy_bytes" in saved_text(project)


def test_a_trainers_datasets_come_with_their_shards_and_pictures(project):
    project.write("shards/a.jsonl", [{"prompt": "Hi."}])
    project.write("data/test.jsonl", [{"prompt": "<image><image>", "images": ["dots/1.png", "other/2.png"]}])
    project.write("data/dots/1.png", "beside the dataset")
    project.write("other/2.png", "in the working folder")
    trainer = {"trainer_server": {"policy_trainer": {"model_server": "model", "validation_fpath": "data/test.jsonl"}}}
    project.write("mesh.yaml", mesh({"transformers_model": {"model_name": str(project.folder)}}, trainer=trainer))
    config = valid("+config_paths=[mesh.yaml]", "+train_fpath=shards/*.jsonl")
    handover = TrainingHandover(config, config.servers["trainer"], instances_of(config), project.folder / "run")
    project.write("run/run.json", "{}")
    handover.write_if_begun()
    keep_only_the_run(project)
    again = valid(SAVED).servers["trainer"].valid
    assert [file.name for file in files_matching(str(again.train_fpath))] == ["a.jsonl"]
    assert (again.validation_fpath.parent / "dots/1.png").read_text() == "beside the dataset"
    assert (again.validation_fpath.parent / "other/2.png").read_text() == "in the working folder"


def test_modules_that_are_loaded_by_a_worked_out_name(project):
    project.write("env.py", ENVIRONMENT + 'def load(kind): return __import__(f"graders.{kind}")')
    project.write("graders/sql.py", "import shared")
    project.write("shared.py", "")
    project.write("mesh.yaml", mesh(resources=MINE))
    save(project)
    assert sorted(file.name for file in (project.folder / "run").rglob("*.py")) == ["env.py", "shared.py", "sql.py"]


def test_a_nexau_workspace(project):
    shutil.copytree(REPOSITORY / "agent_servers/rollout_worker/configs", project.folder / "mine")
    policy = "+policy_model={responses_api_models: {mock_model: {}}}"
    stored = fingerprint_of(save(project, "+config_paths=[mine/nexau.yaml]", policy)).values
    keep_only_the_run(project)
    again = fingerprint_of(valid(SAVED))
    assert again.changes_from(stored) == []
    assert again.values.keys() == stored.keys()


def test_only_our_own_files_are_replaced(project):
    project.write("env.py", "import first\n" + ENVIRONMENT)
    project.write("first.py", "")
    project.write("mesh.yaml", mesh(resources=MINE))
    users = [project.write(name, "mine") for name in ("run/code/env.py", "run/run_config.yaml")]
    save(project)
    assert (project.folder / "run/code_2/first.py").exists()
    users.append(project.write("run/code_2/notes.txt", "mine"))
    project.write("other.py", ENVIRONMENT)
    save(project, "+config_paths=[mesh.yaml]", "+env.entrypoint=other.py")
    assert sorted(file.name for file in (project.folder / "run/code_2").glob("[!._]*")) == ["notes.txt", "other.py"]
    assert [file.read_text() for file in users] == ["mine"] * 3


def test_a_run_from_its_own_copy_keeps_it(project):
    project.write("env.py", ENVIRONMENT)
    project.write("mesh.yaml", mesh(resources=MINE))
    save(project)
    keep_only_the_run(project)
    before = saved_text(project)
    save(project, SAVED)
    assert sorted(saved_text(project)) == sorted(before)


@pytest.mark.parametrize(
    "words", [["+a.api_key=canary"], ["wandb_key=canary"], ["+a={b: {token: canary}}"], ["--password", "canary"]]
)
def test_a_command_is_recorded_without_keys(words):
    command = command_without_secrets(["/bin/ng_train", "+seed=1", *words], Scrubber())
    assert command.startswith("ng_train +seed=1 ")
    assert "canary" not in command
