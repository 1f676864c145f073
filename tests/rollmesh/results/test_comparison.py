"""Comparisons of saved files. `tests/ng_cli/test_comparing.py` has them on a collector's own."""

import json
import random
import statistics

import pytest
from scipy import stats

import rollmesh
from tests.support.project import REPOSITORY


def rollouts(tasks, prompt="{question}", system=None):
    """Each task is its columns, with the `scores` of its rollouts."""
    rows = []
    for index, task in enumerate(tasks):
        columns = {name: value for name, value in task.items() if name != "scores"}
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": prompt.format(index=index, **columns)})
        for repeat, score in enumerate(task["scores"]):
            played = {"responses_create_params": {"input": messages}, "response": {"output": []}}
            verdict = score if isinstance(score, dict) else {"reward": score}
            rows.append(columns | played | verdict | {"_ng_task_index": index, "_ng_rollout_index": repeat})
    return rows


def questions(*scores, **columns):
    return [{"question": f"What is {n} + 1?", **columns, "scores": own} for n, own in enumerate(scores)]


@pytest.fixture
def compare(project):
    def of_rows(a, b, **options):
        project.write("a.jsonl", a)
        project.write("b.jsonl", b)
        return rollmesh.compare("a.jsonl", "b.jsonl", **options)

    return of_rows


def test_shuffled_runs_with_unequal_repeats_give_scipys_figures_for_each_slice(compare):
    chance = random.Random(0)

    def run():
        tasks = questions(*([chance.random() for _ in range(chance.randint(1, 5))] for _ in range(30)))
        return [task | {"meta": {"level": (10, 2, 1)[n % 3]}} for n, task in enumerate(tasks)]

    a = run()
    b = run()
    found = compare(rollouts(a), rollouts(chance.sample(b, 30)), by="meta.level")
    assert [entry["group"] for entry in found] == [None, 1, 2, 10]
    for entry in found:
        changes = [
            statistics.mean(new["scores"]) - statistics.mean(old["scores"])
            for old, new in zip(a, b, strict=True)
            if entry["group"] in (None, old["meta"]["level"])
        ]
        expected = {"tasks": len(changes), "difference": statistics.mean(changes), "stderr": stats.sem(changes)}
        assert entry == pytest.approx(expected | {"group": entry["group"]})


@pytest.mark.parametrize("order_of_keys", [list, sorted])
def test_tasks_that_share_a_prompt_are_told_apart_by_their_columns(compare, order_of_keys):
    a = [{"question": "Guess.", "secret": n, "scores": [n]} for n in range(3)]
    b = [dict(order_of_keys(row.items())) for row in rollouts(a[::-1])]
    assert compare(rollouts(a), b) == [{"group": None, "tasks": 3, "difference": 0, "stderr": 0}]


def test_identical_tasks_are_paired_by_their_place(compare):
    a = [{"question": "Play.", "scores": [n]} for n in range(4)]
    assert compare(rollouts(a), rollouts(a)[1:]) == [{"group": None, "tasks": 3, "difference": 0, "stderr": 0}]


@pytest.mark.parametrize(
    ("options", "columns", "what"),
    [
        ({"system": "Be brief."}, {}, "system prompts"),
        ({"prompt": "Solve: {question}"}, {}, "prompts"),
        ({}, {"answer": 1}, "columns"),
    ],
)
def test_the_same_tasks_asked_another_way_are_paired_with_a_note(compare, caplog, options, columns, what):
    [overall] = compare(
        rollouts(questions([0], [1], [5])), rollouts(questions([1], [2], [6], **columns)[::-1], **options)
    )
    assert (overall["tasks"], overall["difference"], overall["stderr"]) == (3, 1, 0)
    assert f"Paired although their {what} differ: 3 tasks." in caplog.messages


def test_other_tasks_are_not_paired_for_having_the_same_lines_and_ids(compare):
    tasks = [{"id": n, "expected_answer": str(n), "scores": [1]} for n in range(3)]
    with pytest.raises(rollmesh.UsageError, match="no task in common"):
        compare(rollouts(tasks, "What is {index} + 0?"), rollouts(tasks, "What is {index} * 1?"))


def test_what_is_left_out_is_counted_and_enters_no_figure(project, compare, caplog):
    failure = {"error": {"type": "timeout"}, "_ng_rollout_index": 0}
    project.write("b_failures.jsonl", [failure | {"_ng_task_index": task} for task in (0, 2, 2)])
    project.write("b_metrics.json", json.dumps({"expected": 5}))
    masked = {"reward": 0, "mask_sample": True}
    a = questions([1, masked], [0], [1])
    a[0]["level"] = "easy"
    found = compare(rollouts(a), rollouts(questions([1], [1])), by="level")
    assert [tuple(entry.values()) for entry in found] == [(None, 2, 0.5, 0.5), ("easy", 1, 0, None)]
    assert caplog.messages == [
        "Left out of A: 1 rollout that failed, 1 task without a score in both runs.",
        "Left out of B: 1 rollout that failed, 2 rollouts not yet run.",
        "Paired although their columns differ: 1 task.",
        "In no slice, for lack of 'level': 1 task.",
    ]


@pytest.mark.parametrize(("metric", "difference"), [("format", 0.5), ("rewards/format", 0.5), ("n_rows", 11)])
def test_a_part_or_a_field_is_compared_by_its_name(compare, metric, difference):
    a = questions([{"reward": 1, "rewards": {"format": 0.5}, "n_rows": 1}, 0])
    b = questions([{"reward": 1, "rewards": {"format": 1}, "n_rows": 12, "_ng_verdict_fields": ["rewards", "n_rows"]}])
    assert compare(rollouts(a), rollouts(b), metric=metric)[0]["difference"] == difference


def test_a_number_that_a_csv_file_made_text_is_the_same_slice(compare):
    groups = compare(rollouts(questions([0], level="1")), rollouts(questions([1], level=1)), by="level")
    assert [(group["group"], group["difference"]) for group in groups] == [(None, 1), (1, 1)]


@pytest.mark.parametrize(
    ("b", "options", "cause"),
    [
        (questions([1], level=1), {"by": "levle"}, "no compared task has the column 'levle'.*level"),
        (questions([1], level=2), {"by": "level"}, "'level' is 1 in A and 2 in B"),
        (questions([1, 0], level=1), {"by": "reward"}, "rollouts of one task have 1 and 0 as 'reward'"),
        (questions(*[[1]] * 1001), {"by": "question"}, "more than 1000 different values"),
        (questions([1]), {"metric": "level"}, "has no metric 'level'; known: reward"),
        (questions([1]), {"step": 3}, "neither of these is one"),
        (questions([None]), {}, "b.jsonl: line 1 is no saved rollout: its reward is missing"),
        ([], {}, "b.jsonl has no scored rollout"),
    ],
)
def test_a_comparison_that_would_mislead_is_refused(compare, b, options, cause):
    with pytest.raises(rollmesh.UsageError, match=cause):
        compare(rollouts(questions([1], level=1)), rollouts(b), **options)


def write_training_run(project, name, scores_by_step):
    metrics = []
    for step, scores in scores_by_step.items():
        project.write(f"{name}/episodes/validation_{step}.jsonl", rollouts(questions(*([score] for score in scores))))
        project.write(f"{name}/episodes/step_{step}.jsonl", rollouts(questions([100], [-100])))
        metrics += [{"step": step, "scored": 2}, {"step": step, "val_scored": len(scores), "val_failed": 0}]
    project.write(f"{name}/metrics.jsonl", metrics)


def test_training_runs_are_compared_on_one_validation_each(project):
    write_training_run(project, "a", {0: [0, 0], 2: [0, 1], 4: [5, 5]})
    write_training_run(project, "b", {0: [0, 0], 2: [1, 1], 3: [7, 7]})

    def difference(*runs, **options):
        [overall] = rollmesh.compare(*runs, **options)
        return overall["difference"]

    assert difference("a", rollmesh.load("b")) == 0.5
    assert difference("a", "b", step=0) == 0
    assert difference("a", "a", step=(0, 4)) == 5
    assert difference("a/episodes/validation_0.jsonl", "b") == 0
    assert difference("a/episodes/validation_4.jsonl", "b/episodes/validation_3.jsonl") == 2
    with pytest.raises(rollmesh.UsageError, match=r"b has no validation at step 4; it has \[0, 2, 3\]"):
        difference("a", "b", step=4)
    with pytest.raises(rollmesh.UsageError, match="validations at different steps"):
        difference("a/episodes/validation_4.jsonl", "b")
    with pytest.raises(rollmesh.UsageError, match="holds training tasks"):
        difference("a/episodes/step_2.jsonl", "b")
    (project.folder / "a/metrics.jsonl").unlink()
    with pytest.raises(rollmesh.UsageError, match="which lists the run's validations"):
        difference("a/episodes/validation_2.jsonl", "b")


@pytest.mark.parametrize("path", ["format_1/run", "format_2/run", "format_2/run/episodes/validation_0.jsonl"])
def test_a_validation_that_an_earlier_release_saved_in_part_is_refused(path):
    run = REPOSITORY / "tests/trainer_server" / path
    with pytest.raises(rollmesh.UsageError, match="holds 1 of the 2 rollouts that its validation scored"):
        rollmesh.compare(run, run)


def test_collections_of_earlier_releases_are_compared():
    samples = REPOSITORY / "tests/ng_cli/collector"
    [overall] = rollmesh.compare(samples / "format_1/out.jsonl", samples / "format_2/out.jsonl")
    assert (overall["tasks"], overall["difference"]) == (2, 0)
