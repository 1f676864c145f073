"""Named rewards, sliced summaries and `ng_compare`, on real runs."""

import json
import re

import pytest

import rollmesh
from tests.support.project import mesh
from tests.support.training import lines, start_training, write_task

ENVIRONMENT = """
from ng_core import Environment, Verdict

class Sums(Environment):
    def verify(self, response):
        text = response.final_text
        return Verdict(rewards={"correct": text == self.task.answer, "format": text.isdigit()}, n=len(text))
"""


@pytest.mark.lifecycle
def test_two_collections_of_a_shuffled_dataset(project):
    project.write("env.py", ENVIRONMENT)
    levels = ["easy", "easy", "hard\x1b[2J", "hard\x1b[2J"]
    tasks = [{"prompt": f"Task {n}", "answer": "7717"[n], "level": levels[n], "n": n} for n in range(4)]
    for name, reply, rows in (("a", "one", tasks), ("b", "7", tasks[::-1])):
        environment = {"mine": {"entrypoint": "env.py", "reward_weights": {"format": 0.5}}}
        project.write("mesh.yaml", mesh({"mock_model": {"replies": [reply]}}, environment))
        project.write("in.jsonl", rows)
        collected = project.collect(f"+output_jsonl_fpath={name}.jsonl", "+num_repeats=2", "+by=level")
    assert re.search(r"rewards/correct +0.750 \+/- 0.250 \(rollouts: 8\)", collected.stdout)
    assert re.search(r"easy +2 +reward +1.500 \+/- 0.000 +4", collected.stdout)
    b = rollmesh.load("b.jsonl")
    assert b.metrics == json.loads((project.folder / "b_metrics.json").read_text())
    assert b.metrics["metric_statistics"]["n"] == {"mean": 1, "count": 8, "stderr": 0}
    assert [group["group"] for group in rollmesh.load("b.jsonl", by="answer").metrics["by"]["groups"]] == ["1", "7"]

    table = project.run("ng_compare", "a.jsonl", "b.jsonl", "+by=level").stdout
    assert re.search(r"\(all\) +4 +0.000 +1.250 +\+1.250 +0.250 +\+0.454 to \+2.046", table)
    assert "\x1b" not in table + collected.stdout
    options = ("+by=level", "+compare.metric=correct", "+compare.format=json")
    printed = json.loads(project.run("ng_compare", "a.jsonl", "b.jsonl", *options).stdout)
    assert printed == rollmesh.compare("a.jsonl", b, by="level", metric="correct")
    assert printed == [
        pytest.approx({"group": None, "tasks": 4, "difference": 0.75, "stderr": 0.25}),
        pytest.approx({"group": "easy", "tasks": 2, "difference": 1, "stderr": 0}),
        pytest.approx({"group": levels[2], "tasks": 2, "difference": 0.5, "stderr": 0.5}),
    ]
    assert "name two runs, not 1" in project.run("ng_compare", "a.jsonl", status=2).stderr


@pytest.mark.training
def test_a_training_run_reports_the_parts_and_is_compared_on_all_its_held_out_tasks(project, guesser):
    write_task(project, guesser, max_steps=2, groups_per_step=2, save_episodes=1)
    project.write("env.py", ENVIRONMENT.replace("Sums", "Say").replace("task.answer", "task.colour"))
    start_training(project, "+env.reward_weights.correct=2", "+env.reward_weights.format=0").ends_with(0)
    before, step, _, after = lines(project.folder / "run/metrics.jsonl")
    assert step["reward_mean"] == pytest.approx(2 * step["rewards/correct"])
    assert after["val_reward_mean"] == pytest.approx(2 * after["val_rewards/correct"])
    for metric, key in (("reward", "val_reward_mean"), ("n", "val_n")):
        overall, *colours = rollmesh.compare("run", "run", step=[0, 2], metric=metric, by="colour")
        assert overall["tasks"] == sum(colour["tasks"] for colour in colours) == 30
        assert overall["difference"] == pytest.approx(after[key] - before[key])
