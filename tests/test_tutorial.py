"""The tutorial's own files and commands, in order."""

import json
import os
import re
import shlex
import shutil

import pytest

from tests.support.project import REPOSITORY
from tests.support.training import COLOURS, lines

BLOCKS = re.findall(
    r"^(?:`([\w./]+)`\n\n)?```(\w+)\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text(), re.DOTALL | re.MULTILINE
)


def follow(project):
    for file, language, text in BLOCKS:
        if file:
            project.write(file, text)
            continue
        assert language == "sh"
        for command in text.replace("\\\n", "").splitlines():
            print(command, project.start(*shlex.split(command)).ends_with(0, seconds=3000).stdout, sep="\n")
    results = project.folder / "results"
    assert lines(results / "first_reverified_sft.jsonl")
    assert lines(results / "first_reverified_preference.jsonl")
    means = {path.name: json.loads(path.read_text())["mean_reward"] for path in results.glob("*_metrics.json")}
    return {name.removesuffix("_metrics.json"): mean for name, mean in means.items()}


@pytest.mark.training
def test_on_a_tiny_model(project, guesser):
    model = shutil.copytree(guesser, project.folder / "tiny")
    vocabulary = (model / "tokenizer.json").read_text()
    for colour, name in zip(COLOURS, ["Ann", "Ben", "Bob"], strict=True):
        vocabulary = vocabulary.replace(f'"{colour}"', f'"{name}"')
    (model / "tokenizer.json").write_text(vocabulary)
    small = {"max_steps": 2, "groups_per_step": 8, "group_size": 8}
    project.write("env.yaml", {"policy_model": {"model_name": str(model)}, "trainer": small})
    assert follow(project).keys() == {"who", "first", "first_reverified", "after"}
    assert (project.folder / "results/trained/final/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_as_written(project):
    project.env["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "2")
    means = follow(project)
    assert means["first_reverified"] < means["first"]
    held_out = [
        row["val_reward_mean"]
        for row in lines(project.folder / "results/trained/metrics.jsonl")
        if "val_reward_mean" in row
    ]
    assert held_out[-1] > held_out[0] + 0.3
    assert means["after"] > means["first_reverified"] + 0.3
