import json
import shutil

import pytest

import rollmesh
from ng_core import Environment
from tests.support.project import REPOSITORY, mesh, wait_for
from tests.support.saved_runs import episode, write_hacked_run
from tests.support.training import lines
from trainer_server.storage.folder_lock import FolderLock

MENDED = """
    from ng_core import Environment

    class Mended(Environment):
        def verify(self, response):
            assert not hasattr(self.task, "bonus")
            if response.final_text == "crash":
                raise RuntimeError("a bug")
            return response.final_text == self.task.gold
"""
REVIEW = "run/reviews/reverified"


def reverify(project, path="run", *arguments, status=0):
    project.write("mesh.yaml", mesh(resources={"mine": {"entrypoint": "env.py"}}))
    # This policy could not start.
    return project.run(
        "ng_reverify", path, "+config_paths=[mesh.yaml]", "+model.python=/bin/false", *arguments, status=status
    )


@pytest.mark.lifecycle
def test_it_names_the_step_and_follows_a_run_in_progress(project):
    project.write("env.py", MENDED)
    write_hacked_run(project, {1: 0, 2: 0, 9: 1, 10: 8})
    lock = FolderLock(project.folder / "run")
    before = {path: path.read_bytes() for path in (project.folder / "run").rglob("*.jsonl")}

    shown = " ".join(reverify(project).stdout.split())

    assert "9 train 8 1.000 0.875 12.5% 0.0% 10 train 8 1.000 0.000 100.0% 0.0%" in shown
    assert "first gave too much at step 9. From step 10 on, 100.0% of the rollouts score lower, against 4.2%" in shown
    review = rollmesh.load(project.folder / REVIEW)
    assert (review.record["kind"], review.record["first_lower_step"], review.record["rise"]["step"]) == (
        "reverify",
        9,
        10,
    )
    assert [(row["step"], row["lower_share"]) for row in review.metrics] == [(1, 0), (2, 0), (9, 0.125), (10, 1)]
    hack = review.rollouts[16]
    assert (hack["step"], hack["old_reward"], hack["reward"], hack["advantage"]) == (9, 1, 0, 0.5)
    assert not {"bonus", "episode"} & hack.keys()
    assert before == {path: path.read_bytes() for path in (project.folder / "run/episodes").iterdir()}
    assert not lock.has_moved

    # The trainer has resumed from step 2, and sampled step 9 anew.
    (project.folder / "run/episodes/step_10.jsonl").unlink()
    write_hacked_run(project, {9: 0})
    again = reverify(project)
    assert "Resuming: 23 of 24" in again.stderr
    assert "No rollout scores lower now." in again.stdout
    assert len(lines(project.folder / REVIEW / "rollouts.jsonl")) == 24

    project.write("env.py", MENDED + "\n    # Mended again.\n")
    assert "env.entrypoint" in reverify(project, status=2).stderr
    lock.close()


@pytest.mark.lifecycle
def test_a_run_of_the_release(project):
    shutil.copytree(REPOSITORY / "tests/trainer_server/format_1", project.folder, dirs_exist_ok=True)
    shutil.rmtree(project.folder / "guesser")
    (project.folder / "train.jsonl").write_text("")
    code = (project.folder / "env.py").read_text()
    project.write("env.py", code.replace("== self.task.colour", '== self.task.colour != "blue"'))

    shown = project.run("ng_reverify", "run", "+config_paths=[mesh.yaml]")

    assert "first gave too much at step 1." in shown.stdout
    assert "Starting agent, env\n" in shown.stderr
    places = [(row["step"], row["split"]) for row in lines(project.folder / REVIEW / "metrics.jsonl")]
    assert places == [(0, "validation"), (1, "train"), (2, "train"), (2, "validation")]


@pytest.mark.lifecycle
def test_one_file_with_a_task_drawn_twice_and_a_failure(project):
    project.write("env.py", MENDED)
    rows = [episode(3, 0, text, 1, gold="a", split="own") for text in ("a", "a", "b", "crash")]
    project.write("run/episodes/step_4.jsonl", rows)
    assert "Failures 1, in" in " ".join(reverify(project, "run/episodes/step_4.jsonl", status=1).stdout.split())
    review = rollmesh.load(project.folder / "run/reviews/step_4_reverified.jsonl")
    assert [(row["reward"], row["input_split"]) for row in review.rollouts] == [(1, "own"), (1, "own"), (0, "own")]
    assert [(row["count"], row["missing"]) for row in review.metrics] == [(3, 1)]
    assert "a bug" in review.failures[0]["error"]["message"]
    assert [path.name for path in (project.folder / "run/episodes").iterdir()] == ["step_4.jsonl"]


@pytest.mark.slow
def test_from_python_with_a_class(project):
    class Mended(Environment):
        def verify(self, response):
            return response.final_text == self.task.gold

    write_hacked_run(project, {1: 0, 2: 4})
    review = rollmesh.reverify(project.folder / "run", environment=Mended)
    assert review.to_pandas().new_reward_mean.tolist() == [1, 0.5]

    model = {"mock_model": {"replies": ["4"]}}
    tasks = [{"prompt": "2 + 2?", "answer": "4", "gold": "four"}]
    result = rollmesh.evaluate(environment="library_judge_math", model=model, tasks=tasks, output_dir=project.folder)
    again = rollmesh.reverify(result, environment=Mended)
    assert (again.path.name, again.metrics["mean_reward"]) == ("rollouts_reverified.jsonl", 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"output_jsonl_fpath": "run/episodes/again.jsonl"}, "is the trainer's"),
        ({"output_jsonl_fpath": "run/notes.jsonl"}, "no review's record says that we wrote it"),
        ({"review_name": "../episodes"}, "review_name"),
        ({"input_jsonl_fpath": "run/notes.jsonl"}, "does not apply to a training run"),
    ],
)
def test_refusals(project, monkeypatch, settings, message):
    monkeypatch.chdir(project.folder)
    write_hacked_run(project, {1: 0})
    notes = project.write("run/notes.jsonl", [{"mine": True}])
    with pytest.raises(rollmesh.UsageError, match=message):
        rollmesh.reverify("run", environment="library_judge_math", overwrite=True, **settings)
    assert json.loads(notes.read_text()) == {"mine": True}


@pytest.mark.slow
def test_a_verifier_that_needs_its_session_is_refused(project):
    write_hacked_run(project, {1: 0})
    with pytest.raises(rollmesh.UsageError, match="may need session state"):
        rollmesh.reverify(project.folder / "run", environment="example_counter")


@pytest.mark.slow
def test_chosen_tasks_train_and_are_scored_again_meanwhile(project):
    shutil.copytree(REPOSITORY / "tests/trainer_server/format_1", project.folder, dirs_exist_ok=True)
    shutil.rmtree(project.folder / "run")
    rows = [row | {"source": "own"} for row in lines(project.folder / "train.jsonl")]
    project.write("in.jsonl", rows)
    project.write("validation.jsonl", rows)
    project.collect("+num_repeats=8", "+responses_create_params.top_p=0.9", "+seed=0")
    project.run("ng_export", "out.jsonl", "+export.format=tasks", "+export.pass_rate=[0.1,0.9]")
    config = "+config_paths=[mesh.yaml]"
    settings = ("+train_fpath=out_tasks.jsonl", "+max_steps=100000", "+trainer.save_episodes=all")
    training = project.start("ng_train", config, *settings)
    wait_for(lambda: project.lines_so_far("run/metrics.jsonl") > 3, 240)
    code = (project.folder / "env.py").read_text()
    project.write("env.py", code.replace("colour: str", "colour: str\n    source: str"))

    shown = project.run("ng_reverify", "run", config, "+limit=4", "+review_name=same")

    assert "No rollout scores lower now." in shown.stdout
    rows = lines(project.folder / "run/reviews/same/rollouts.jsonl")
    assert {(row["source"], row["input_source"]) for row in rows} == {("agent", "own")}
    assert any(row["reward"] for row in rows)
    steps = project.lines_so_far("run/metrics.jsonl")
    wait_for(lambda: project.lines_so_far("run/metrics.jsonl") > steps)
    assert training.process.poll() is None
