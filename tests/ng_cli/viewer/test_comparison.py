"""The viewer's comparison, which must give the figures of `rollmesh.compare`."""

import asyncio
import json
import random

import pytest

import rollmesh
from ng_cli.viewer.comparison import CompareQuery, compare
from tests.support.browser import failed, opened, scored, write_training_run


def compared(a, b, **query):
    runs = [opened(path) if isinstance(path, str) else path for path in (a, b)]
    return asyncio.run(compare(tuple(runs), None, CompareQuery(**query)))[0]


def test_runs_are_compared_over_the_tasks_that_both_have_scored(project):
    project.write("a.jsonl", [scored(0, 0), scored(0, 1, 1), scored(1, 1), scored(2, 1), scored(3, 1)])
    project.write("b.jsonl", [scored(0, 1), scored(1, 0), scored(2, 1), failed(3)])
    table = compared("a.jsonl", "b.jsonl")
    assert table["kinds"] == {"better": 1, "worse": 1, "same": 1}
    figures = [table["overall"][name] for name in ("mean_a", "mean_b", "difference", "stderr")]
    assert figures == pytest.approx([2.5 / 3, 2 / 3, -0.5 / 3, 0.44096], abs=1e-5)
    assert "1 of A's tasks and 0 of B's" in table["notes"][0]
    assert "0 of A's and 1 of B's" in table["notes"][1]


@pytest.mark.parametrize("metric", ["reward", "rewards/format", "n_rows"])
def test_the_figures_are_those_of_the_library(project, metric):
    chance = random.Random(0)
    for name in "ab":
        questions = chance.sample(range(40), 30)
        rows = []
        for task, question in enumerate(questions):
            for sample in range(chance.randint(1, 4)):
                verdict = {"rewards": {"format": chance.random()}, "n_rows": chance.randrange(9)}
                row = scored(task, chance.random(), sample, f"question {question}", **verdict)
                rows.append({"id": question, "meta": {"level": question % 3}} | row)
        project.write(f"{name}.jsonl", chance.sample(rows, len(rows)))
    table = compared("a.jsonl", "b.jsonl", by="meta.level", metric=metric)
    expected = rollmesh.compare("a.jsonl", "b.jsonl", by="meta.level", metric=metric)
    assert [row["label"] for row in table["slices"]] == ["0", "1", "2"]
    for ours, theirs in zip([table["overall"], *table["slices"]], expected, strict=True):
        for name in ("tasks", "difference", "stderr"):
            assert ours[name] == pytest.approx(theirs[name])
    assert table["columns"] == ["meta.level"]
    assert table["metrics"] == ["n_rows", "rewards/format"]


def test_training_runs_meet_on_held_out_tasks_at_one_step(project):
    write_training_run(project, "a", {0: [0, 0], 2: [0, 1], 4: [1, 1]})
    write_training_run(project, "b", {0: [0, 0], 2: [1, 1]})
    table = compared("a", "b")
    assert [side["step"] for side in table["sides"]] == [2, 2]
    assert [table["overall"][name] for name in ("tasks", "mean_a", "mean_b")] == [2, 0.5, 1]
    assert compared("a", "b", step=4, step_b=0)["overall"]["difference"] == -1
    assert compared("a", "b/episodes/validation_2.jsonl", step=0)["overall"]["difference"] == 1
    assert "no validation at step 4" in compared("a", "b", step=4)["refusal"]
    assert "holds training tasks" in compared("a/episodes/step_2.jsonl", "b")["refusal"]
    run = opened("a")
    assert [side["step"] for side in compared(run, run)["sides"]] == [0, 4]


def test_a_validation_that_was_saved_in_part_gives_no_figure(project):
    write_training_run(project, "run", {0: [1, 1, 0, 0], 2: [1, 1, 1, 0]}, most_saved=2)
    table = compared("run/episodes/validation_0.jsonl", "run/episodes/validation_2.jsonl")
    assert "holds 2 of the 4 rollouts" in table["refusal"]
    assert (table["overall"], table["total"]) == (None, 0)
    assert [side["recorded"] for side in table["sides"]] == [0.5, 0.75]


def test_a_file_that_grows_or_is_replaced_is_compared_as_it_is_now(project):
    project.write("a.jsonl", [scored(0, 0), scored(1, 0)])
    path = project.write("b.jsonl", [scored(0, 1)])
    growing = opened(path)
    assert compared("a.jsonl", growing)["overall"]["difference"] == 1
    with path.open("a") as file:
        print(json.dumps(scored(1, 0)), file=file)
    asyncio.run(growing.refresh())
    assert compared("a.jsonl", growing)["overall"]["difference"] == 0.5
    project.write("b.jsonl", [scored(1, 0.25)])
    asyncio.run(growing.refresh())
    assert compared("a.jsonl", growing)["overall"]["difference"] == 0.25
