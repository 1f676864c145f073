"""The tutorial's own files and commands, in order."""

import json
import os
import re
import shlex
import shutil

import pytest

import rollmesh
from tests.support.project import REPOSITORY
from tests.support.training import COLOURS, lines

BLOCKS = re.findall(
    r"^(?:`([\w./]+)`\n\n)?```(\w+)\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text(), re.DOTALL | re.MULTILINE
)


def run(project, command):
    words = shlex.split(command)
    if words[0] == "mv":
        shutil.move(*(project.folder / name for name in words[1:]))
        return ""
    variables = dict(word.split("=") for word in words if re.fullmatch(r"[A-Z_]+=\w+", word))
    before, project.env = project.env, project.env | variables
    started = project.start(*words[len(variables) :])
    project.env = before
    return started.ends_with(0, seconds=3000).stdout


def steps_in(folder, key):
    return {row["step"]: row[key] for row in lines(folder / "metrics.jsonl") if key in row}


def follow(project):
    """Profile, filter, sweep, compare, find the hack's step, branch from before it, move the run and go on."""
    printed = ""
    for file, language, text in BLOCKS:
        if file:
            project.write(file, text)
            continue
        assert language == "sh"
        for command in text.replace("\\\n", "").splitlines():
            printed += f"{command}\n{run(project, command)}\n"
    print(printed)
    results, received = project.folder / "results", project.folder / "received"
    assert lines(results / "first_reverified_sft.jsonl")
    assert lines(results / "first_reverified_preference.jsonl")

    tasks, profile = lines(project.folder / "put_away/tasks.jsonl"), project.records("results/profile.jsonl")
    passes = [sum(row["reward"] for row in profile[8 * at : 8 * at + 8]) for at in range(len(tasks))]
    kept = [task for task, count in zip(tasks, passes, strict=True) if 0 < count < 8]
    assert lines(results / "profile_tasks.jsonl") == kept and 0 < len(kept) < len(tasks)

    slow, fast = (results / f"lr/learning_rate={rate}" for rate in ("1e-7", "2e-5"))
    overall, *slices = rollmesh.compare(slow, fast, by="answer")
    held_out = [steps_in(folder, "val_reward_mean")[12] for folder in (slow, fast)]
    assert overall["difference"] == pytest.approx(held_out[1] - held_out[0])
    assert overall["tasks"] == sum(entry["tasks"] for entry in slices) > 60

    assert "The old verifier first gave too much at step 13." in printed
    assert json.loads((received / "run.json").read_text())["parent"]["step"] == 12
    assert steps_in(received, "learning_rate") == dict.fromkeys(range(13, 18), 1e-5)
    assert steps_in(received, "val_reward_mean")[12] == held_out[1]
    means = {path.name: json.loads(path.read_text())["mean_reward"] for path in results.glob("*_metrics.json")}
    return {name.removesuffix("_metrics.json"): mean for name, mean in means.items()}, overall


@pytest.mark.slow
@pytest.mark.training
@pytest.mark.timeout(900)
def test_on_a_tiny_model(project, guesser):
    model = shutil.copytree(guesser, project.folder / "tiny")
    vocabulary = (model / "tokenizer.json").read_text()
    for colour, name in zip(COLOURS, ["Ann", "Ben", "Bob"], strict=True):
        vocabulary = vocabulary.replace(f'"{colour}"', f'"{name}"')
    (model / "tokenizer.json").write_text(vocabulary)
    small = {"groups_per_step": 4, "group_size": 4}
    project.write("env.yaml", {"policy_model": {"model_name": str(model)}, "trainer": small})
    means, _ = follow(project)
    assert means.keys() == {"who", "first", "first_reverified", "profile", "after"}


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_as_written(project):
    project.env["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "2")
    means, compared = follow(project)
    assert means["first_reverified"] < means["first"]
    assert compared["difference"] > 2 * compared["stderr"]
    assert means["after"] > means["first_reverified"] + 0.3
