"""A run is repeated from its own folder, after that has moved and the project is gone."""

import base64
import json
import shutil
import subprocess
import sys

import pytest
import yaml

import rollmesh
from tests.support.project import Project, mesh
from tests.support.training import step_rows, write_task

KEY = "canary-0123456789"
ENVIRONMENT = """
    from pathlib import Path
    from pydantic import SecretStr
    from ng_core import Environment, EnvironmentConfig
    from scoring.rules import bonus

    BASE = float((Path(__file__).parent / "tables" / "base.txt").read_text())

    class Config(EnvironmentConfig):
        extra: Path
        api_key: SecretStr

    class Scored(Environment):
        config: Config

        async def verify(self, response):
            import lazy
            assert self.config.api_key.get_secret_value().endswith("789")
            return BASE + bonus() + lazy.SHARE + float(self.config.extra.read_text())
"""
ADVANTAGE = """
    from scale import SCALE

    def centred(returns, tokens):
        return [[[SCALE * (value - 0.5) for value in turns] for turns in group] for group in returns]
"""


def everything_in(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


@pytest.fixture
def author(tmp_path):
    (tmp_path / "author").mkdir()
    with Project(tmp_path / "author") as project:
        yield project


@pytest.fixture
def reader(tmp_path):
    (tmp_path / "reader").mkdir()
    with Project(tmp_path / "reader") as project:
        yield project


def hand_over(author, folder, reader):
    shutil.move(author.folder / folder, reader.folder / "moved")
    shutil.rmtree(author.folder)


def test_a_collection(author, reader):
    author.write("sql/env.py", ENVIRONMENT)
    author.write("sql/lazy.py", "SHARE = 0.125")
    author.write("sql/unused.py", "")
    author.write("sql/tables/base.txt", "0.5")
    author.write("sql/extra.txt", "0.0625")
    author.write("library/scoring/rules.py", "def bonus(): return 0.25")
    author.write("env.yaml", {"service_key": KEY})
    author.env["PYTHONPATH"] = str(author.folder / "library")
    environment = {"scored": {"entrypoint": "env.py", "extra": "extra.txt", "api_key": "${service_key}"}}
    author.write("sql/mesh.yaml", mesh({"mock_model": {"replies": [r"\${kept}"]}}, environment))
    author.prompts(2)
    git = ["git", "-C", str(author.folder), "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in (["init", "-q"], ["add", "sql", "library"], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *words], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    arguments = ["+config_paths=[sql/mesh.yaml]", "+input_jsonl_fpath=in.jsonl", "+limit=1", "+overwrite=true"]
    author.run("ng_collect_rollouts", *arguments, "+env.token=canary-x")
    hand_over(author, "results", reader)
    assert b"canary" not in everything_in(reader.folder / "moved")
    assert not list(reader.folder.rglob("unused.py"))

    again = ["ng_collect_rollouts", "+config_paths=[moved/rollouts_run_config.yaml]", "+env.token=null"]
    assert "the variable 'service_key' is not set; set it in env.yaml" in reader.run(*again, status=2).stderr
    reader.write("env.yaml", {"service_key": KEY})
    assert "Resuming: 1 of 2" in reader.run(*again, "+limit=2").stderr
    records = reader.records("moved/rollouts.jsonl")
    assert [record["reward"] for record in records] == [0.9375, 0.9375]
    assert records[1]["response"]["output"][0]["content"][0]["text"] == "${kept}"

    provenance = rollmesh.load(reader.folder / "moved").provenance
    assert provenance["git"] == {"commit": commit, "dirty": False}
    assert provenance["command"].endswith("+overwrite=true '+env.token=***'")
    assert provenance["packages"]["rollmesh"] == provenance["rollmesh_version"]
    assert provenance["packages"]["pytest"] == pytest.__version__
    assert "+limit=2" in provenance["resumed"][0]["command"]


@pytest.mark.slow
def test_nemo_gyms_layout_and_scoring_again(author, reader):
    code = """
        from ng_core import Environment
        from resources_servers.mine.rules import SCORE

        class Mine(Environment):
            def verify(self, response): return SCORE
    """
    author.write("resources_servers/mine/app.py", code)
    author.write("resources_servers/mine/rules.py", "SCORE = 0.5")
    author.write("mesh.yaml", mesh({"mock_model": {}}, {"mine": {"entrypoint": "app.py"}}))
    author.prompts(1)
    author.run("ng_collect_rollouts", "+config_paths=[mesh.yaml]", "+input_jsonl_fpath=in.jsonl")
    hand_over(author, "results", reader)
    saved = "+config_paths=[moved/rollouts_run_config.yaml]"
    reader.run("ng_collect_rollouts", saved, "+output_dir=again")
    assert reader.records("again/rollouts.jsonl")[0]["reward"] == 0.5
    reader.run("ng_reverify", "moved/rollouts.jsonl", saved)
    assert reader.records("moved/rollouts_reverified.jsonl")[0]["reward"] == 0.5


@pytest.mark.lifecycle
def test_a_class_and_rows_from_python(author, reader):
    author.write("helpers.py", "def score(): return 0.75")
    script = """
        import sys
        import rollmesh
        from helpers import score
        from ng_core import Environment

        SERVICE_TOKEN = sys.argv[2]

        class Scored(Environment):
            def verify(self, response):
                return score() if SERVICE_TOKEN else 0

        model = {"mock_model": {"replies": ["Hi."]}}
        rollmesh.evaluate(environment=Scored, model=model, tasks=[{"prompt": "Hi."}], output_jsonl_fpath="run/a.jsonl")
    """
    author.write("script.py", script)
    author.run(sys.executable, "script.py", "--api-key", KEY)
    hand_over(author, "run", reader)
    saved = json.loads((reader.folder / "moved/a_code/environment.class.json").read_text())
    assert KEY.encode() not in everything_in(reader.folder / "moved") + base64.b64decode(saved["data"])
    assert "def verify" in (reader.folder / "moved/a_code/environment.class.txt").read_text()
    reader.run("ng_collect_rollouts", "+config_paths=[moved/a_run_config.yaml]", "+output_jsonl_fpath=out.jsonl")
    reader.assert_each_scored_once(1, reward=0.75)


@pytest.mark.slow
def test_a_training_run_and_its_branch(author, reader, guesser):
    write_task(author, guesser, max_steps=2, save_every=1, advantage="own/advantage.py:centred")
    author.write("own/advantage.py", ADVANTAGE)
    author.write("own/scale.py", "SCALE = 2")
    author.run("ng_train", "+config_paths=[mesh.yaml]", "+seed=0", "+overwrite=true")
    first = [row["grad_norm"] for row in step_rows(author)]
    parent = "+from_checkpoint=run/checkpoints/step_1"
    author.run("ng_train", "+config_paths=[run/run_config.yaml]", parent, "+output_dir=branch")
    shutil.move(author.folder / "branch", reader.folder / "branch")
    hand_over(author, "run", reader)

    reader.run("ng_train", "+config_paths=[moved/run_config.yaml]", "+output_dir=run")
    assert [row["grad_norm"] for row in step_rows(reader)] == pytest.approx(first, rel=1e-3)
    resumed = reader.run("ng_train", "+config_paths=[branch/run_config.yaml]", "+max_steps=3")
    assert "resuming from" in resumed.stderr
    assert (reader.folder / "branch/checkpoints/step_3").is_dir()
    assert yaml.safe_load((reader.folder / "branch/run_config.yaml").read_text())["max_steps"] == 3
    provenance = rollmesh.load(reader.folder / "branch").provenance
    assert provenance["models"]["model"]["digest"]
    assert len(provenance["resumed"]) == 1


@pytest.mark.slow
def test_a_sweep_of_a_class_is_trained_on_from_python(author, reader, guesser):
    script = """
        import sys
        import rollmesh
        from ng_core import Environment

        class Say(Environment):
            def verify(self, response):
                return response.final_text.strip() == self.task.colour

        rows = [{"prompt": f"say {colour}", "colour": colour} for colour in ("red", "green")]
        fields = {"policy_model.max_new_tokens": 3, "trainer.groups_per_step": 2}
        data = {"tasks": rows, "validation_tasks": rows, "overrides": fields}
        settings = {"sweep_mode": "train", "max_steps": 1, "output_dir": "sweep"}
        rollmesh.sweep({"seed": [1]}, environment=Say, model=sys.argv[1], **data, **settings)
    """
    author.write("script.py", script)
    author.run(sys.executable, "script.py", guesser)
    hand_over(author, "sweep/seed=1", reader)
    run = rollmesh.train(config_paths=rollmesh.load(reader.folder / "moved").run_config, max_steps=2)
    assert run.folder == reader.folder / "moved"
    assert [row["step"] for row in run.metrics if "step_seconds" in row] == [1, 2]
    assert len(run.provenance["resumed"]) == 1
