import json
from itertools import islice

import pytest

from resources_servers.countdown.app import Task, final_expression, mistake_in
from resources_servers.countdown.generate import tasks
from tests.support.project import REPOSITORY


@pytest.mark.parametrize(
    ("reply", "mistake"),
    [
        ("<answer> 2 * 2 * 6 </answer>", None),
        (r"<answer>1</answer> No: <answer>\boxed{6 \cdot (2 + 2) = 24}</answer>", None),
        (r"\boxed{(2 + 2) * 6}", None),
        ("<answer>24</answer>", "each number"),
        ("<answer>2 * 2 * 6 + 2 - 2</answer>", "each number"),
        ("<answer>2 + 2 + 6 = 24</answer>", "equals 10"),
        ("<answer>2 * 2 * 6 = 25</answer>", "only the target"),
        ("<answer>2 * 2 * 6</answer> or <answer>2 + 2 + 6</answer>", "equals 10"),
        ("<answer>6 / (2 - 2)</answer>", "zero"),
        ("<think><answer>2 * 2 * 6</answer>", "no expression"),
        ("<answer>2 * 2 * 6", "no expression"),
    ],
)
def test_rules(reply, mistake):
    found = mistake_in(final_expression(reply), Task.model_validate({"nums": "[2, 6, 2]", "target": "24"}))
    assert mistake in found if mistake else found is None


@pytest.mark.parametrize("size", [2, 4, 8])
def test_generated_tasks_are_solvable_distinct_and_held_out(size):
    train, held_out = list(islice(tasks("train", 1, size), 300)), list(islice(tasks("validation", 2, size), 50))
    assert len({row["prompt"] for row in train + held_out}) == 350
    assert {mistake_in(row["solution"], Task(**row)) for row in train + held_out} == {None}
    assert train == list(islice(tasks("train", 1, size), 300))


def test_the_generator_says_when_it_runs_out(project):
    generate = ("python", "-m", "resources_servers.countdown.generate", "--size=2", "--largest=2")
    assert "different tasks" in project.run(*generate, status=2).stderr


def test_generated_and_shipped_tasks_run(project):
    printed = project.run("python", "-m", "resources_servers.countdown.generate", "--count=5").stdout
    shipped = (REPOSITORY / "resources_servers/countdown/data/example.jsonl").read_text()
    rows = [json.loads(line) for line in (printed + shipped).splitlines()]
    solved = [row | {"prompt": f"<answer>{row['solution']}</answer>"} for row in rows]
    project.write("in.jsonl", [*solved, rows[0], rows[0] | {"numbers": []}])
    model = "models_servers/mock_model/configs/mock_model.yaml"
    project.write("mesh.yaml", {"config_paths": [model, "resources_servers/countdown/configs/countdown.yaml"]})
    project.collect(status=1)
    assert [record["reward"] for record in project.records()] == [1] * 10 + [0]
    assert [failure["error"]["type"] for failure in project.failures()] == ["invalid_task"]
