import json
import signal

import pytest

import rollmesh
from tests.support.project import mesh, wait_for
from tests.support.training import write_task

ENVIRONMENT = """
    import asyncio, os
    from ng_core import Environment, EnvironmentConfig

    class Config(EnvironmentConfig):
        score: float = 0

    class Scored(Environment):
        config: Config

        async def verify(self, response):
            while self.config.score == 0.5 and os.path.exists("held"):
                await asyncio.sleep(0.05)
            if self.config.score == 0.25 and os.path.exists("broken"):
                raise RuntimeError("the verifier has a bug")
            return self.config.score
"""
SHARED = ("+config_paths=[mesh.yaml]", "+input_jsonl_fpath=in.jsonl")


@pytest.fixture
def scored(project):
    project.write("env.py", ENVIRONMENT)
    project.write("mesh.yaml", mesh({"mock_model": {"replies": ["Hi."]}}, {"scored": {"entrypoint": "env.py"}}))
    project.prompts(2)
    return project


def statuses(project):
    record = json.loads((project.folder / "results/sweep/sweep.json").read_text())
    return [(run["overrides"]["env.score"], run["status"]) for run in record["runs"]]


@pytest.mark.lifecycle
def test_a_sweep_goes_past_failures_and_resumes(scored):
    broken = scored.write("broken", "")
    first = scored.run("ng_sweep", *SHARED, "+env.score=0.25,high,1", status=1)
    assert statuses(scored) == [(0.25, "failed"), ("high", "failed"), (1, "done")]
    assert "score=high has a bad config" in first.stderr
    assert "the verifier has a bug" in first.stdout.splitlines()[-3]
    assert first.stdout.splitlines()[-4].split() == ["1", "done", "2", "0", "1.000", "0.000", "score=1"]
    finished = scored.folder / "results/sweep/score=1/rollouts.jsonl"
    written = finished.stat().st_mtime_ns

    broken.unlink()
    sweep = rollmesh.sweep(
        {"env.score": [0.25, 1]}, config_paths="mesh.yaml", tasks="in.jsonl", output_dir="results/sweep"
    )
    assert list(sweep.to_pandas()["mean_reward"]) == [0.25, 1]
    assert finished.stat().st_mtime_ns == written
    assert len(rollmesh.load(sweep.runs[0]["path"]).rollouts) == 2
    assert [run["status"] for run in rollmesh.load("results/sweep").runs] == ["done", "failed", "done"]


@pytest.mark.slow
def test_ctrl_c_ends_the_sweep_and_a_second_one_is_kept_out(scored):
    held = scored.write("held", "")
    command = scored.start("ng_sweep", *SHARED, "+env.score=0.5,1")
    wait_for((scored.folder / "results/sweep/score=0.5/rollouts_run.json").exists)
    assert "another sweep" in scored.run("ng_sweep", *SHARED, "+env.score=0.5,1", status=2).stderr
    command.process.send_signal(signal.SIGINT)
    command.ends_with(1)
    assert statuses(scored) == [(0.5, "stopped"), (1, "pending")]
    held.unlink()
    scored.run("ng_sweep", *SHARED, "+env.score=0.5,1")
    assert statuses(scored) == [(0.5, "done"), (1, "done")]


@pytest.mark.parametrize(
    ("grid", "more", "message"),
    [
        ({"env.scor": [0, 1]}, {}, "did you mean 'score'"),
        ({"seed": [0, 1]}, {"max_steps": 2}, "a sweep of evaluations does not use"),
        ({"seed": [0, 1]}, {"sweep_mode": "train"}, "no trainer"),
        ({"seed": [0, 1]}, {"output_jsonl_fpath": "x.jsonl"}, "a file of its own"),
        ({"output_dir": ["a", "b"]}, {}, "can't be swept"),
        ({"env.token": ["abc", "abd"]}, {}, "holds a secret"),
        ({"seed": "0,1"}, {}, "a list of values"),
    ],
)
def test_a_sweep_that_cannot_run_writes_nothing(scored, grid, more, message):
    with pytest.raises(rollmesh.UsageError, match=message):
        rollmesh.sweep(grid, config_paths="mesh.yaml", **more)
    assert not (scored.folder / "results").exists()


@pytest.mark.slow
def test_a_sweep_of_training_runs(project, guesser):
    write_task(project, guesser, max_steps=1)
    command = project.run("ng_sweep", "+config_paths=[mesh.yaml]", "+trainer.learning_rate=1e-4,1e-2", "+seed=0")
    assert "Held out" in command.stdout.splitlines()[-5]
    runs = rollmesh.load("run").runs
    assert [(run["status"], run["metrics"]["step"]) for run in runs] == [("done", 1), ("done", 1)]
    assert len({(run["path"] / "final/model.safetensors").read_bytes() for run in runs}) == 2
