"""Generated tasks, which need no image, and reading folders of tasks."""

from itertools import islice

import pytest

from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.reader import read_rows
from resources_servers.terminal_bench.generate import tasks
from tests.support.sandboxes import require
from tests.support.training import lines, step_rows


def generate(project, *arguments):
    return project.start("python", "-m", "resources_servers.terminal_bench.generate", "made", *arguments)


def test_the_splits_share_no_task_whatever_the_seeds():
    train, validation = (
        {name for seed in range(3) for name, _ in islice(tasks(split, seed), 50)} for split in ("train", "validation")
    )
    assert (len(train), len(validation), train & validation) == (150, 150, set())


@pytest.mark.slow
def test_generated_tasks_are_sound_without_docker(project):
    require("bubblewrap")
    generate(project, "--train=10", "--validation=0").ends_with(0)
    assert "exists already" in generate(project).ends_with(2).stderr
    arguments = ("-m", "resources_servers.terminal_bench.check", "made/train", "+sandbox.provider=bubblewrap")
    assert "10 of 10 tasks are sound" in project.run("python", *arguments).stdout


def test_without_a_provider_the_run_stops_and_says_so(project):
    project.env |= {"PATH": str(project.folder), "DOCKER_HOST": f"unix://{project.folder}/nothing"}
    project.write("mesh.yaml", {"config_paths": ["configs/check_tasks.yaml"], "sandbox": {"provider": "auto"}})
    output = project.run("ng_collect_rollouts", "+config_paths=[mesh.yaml]", status=1).stderr
    assert "Install docker or bubblewrap, or use a dev node. Model code never runs outside a sandbox" in output


@pytest.mark.training
def test_training_on_a_mix_of_maths_and_terminal_tasks(project, guesser):
    require("bubblewrap")
    generate(project, "--train=5", "--validation=2").ends_with(0)
    terminal = {"train_fpath": "made/train", "validation_fpath": "made/validation"}
    maths = {"train_fpath": "resources_servers/library_judge_math/data/example.jsonl"}
    trainer = {"sources": {"math_agent": maths, "terminal_agent": terminal}, "groups_per_step": 2, "group_size": 2}
    includes = ["configs/train_math.yaml", "resources_servers/terminal_bench/configs/terminal_bench.yaml"]
    own = {"model_name": str(guesser), "policy_model": {"max_new_tokens": 3}, "trainer": trainer}
    project.write("mix.yaml", {"config_paths": includes, **own})
    project.run("ng_train", "+config_paths=[mix.yaml]", "+max_steps=3", "+output_dir=run")
    assert [(row["math_agent/scored"], row["terminal_agent/scored"]) for row in step_rows(project)] == [(2, 2)] * 3
    episodes = lines(project.folder / "run/episodes/step_3.jsonl")
    assert {row["source"]: row["episode"]["trajectories"][0]["turn_discount"] for row in episodes} == {
        "math_agent": 1,
        "terminal_agent": 0.9,
    }


@pytest.mark.parametrize("text", ["instruction: [", "difficulty: easy", "- a list", "instruction: ''", "\udcff"])
def test_a_broken_task_fails_alone(project, text):
    project.write("tasks/a/task.yaml", "\ufeffinstruction: Go\r\n")
    project.write("tasks/b/task.yaml", "").write_bytes(text.encode(errors="surrogateescape"))
    project.write("tasks/notes/README.md", "")
    good, bad = read_rows("tasks", DatasetOptions())
    assert (good.data["task_name"], good.data["prompt"], bad.data, bool(bad.error)) == ("a", "Go", None, True)
