"""Means, and filters on numeric fields."""

import pytest
from pydantic import ValidationError

from ng_cli.viewer import queries
from ng_cli.viewer.queries import Query
from tests.support.browser import opened, scored, write_training_run


def table_of(path, **query):
    run = opened(path)
    fields = {name for file in run.files.values() for name in file.fields}
    return queries.rollouts(run.entries(), Query(**query), fields, run.curves())


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("1", [1]),
        ("=1.0", [1]),
        ("!=1", [-2, 3, 12]),
        ("<3", [-2, 1]),
        ("<=3", [-2, 1, 3]),
        (">3", [12]),
        (">=3e0", [3, 12]),
        ("1..3", [1, 3]),
        ("-2..-.5", [-2]),
    ],
)
def test_a_condition_goes_by_value(project, condition, kept):
    rows = [scored(task, **{"n:rows": value}) for task, value in enumerate([12, 1, 3, -2, "1", None])]
    project.write("out.jsonl", rows)
    _, entries = table_of("out.jsonl", where=[f"n:rows:{condition}"], sort="where.n:rows")
    assert [entry.numbers["n:rows"] for entry in entries] == kept


@pytest.mark.parametrize("condition", ["n:", "n:one", "n:=<1", "n:nan", "n:1..", "n:1...2..3"])
def test_what_is_no_condition_is_refused(condition):
    with pytest.raises(ValidationError, match="is no number, comparison"):
        Query(where=[condition])


def test_parts_and_the_verdicts_numbers_are_averaged_but_no_column_of_the_task(project):
    listed = {"n_rows": 4, "level": 7, "rewards": {"format": 1}, "_ng_verdict_fields": ["n_rows", "rewards"]}
    unlisted = {"level": 7} | scored(1, n_rows=2, ran=True, metrics={"depth": 3})
    project.write("out.jsonl", [scored(0, **listed), unlisted])
    table, _ = table_of("out.jsonl")
    found = {field["name"]: (field["count"], field["mean"], field["stderr"]) for field in table["fields"]}
    assert found == {"rewards/format": (1, 1, None), "depth": (1, 3, None), "n_rows": (2, 3, 1), "ran": (1, 1, None)}


def test_a_mean_is_never_pooled_over_splits_nor_taken_from_the_saved_part(project):
    write_training_run(project, "run", {0: [1, 1, 0, 0], 2: [1, 1, 1, 0]}, most_saved=2)
    table, _ = table_of("run")
    assert {reward["split"]: reward["mean"] for reward in table["rewards"]} == {"train": 9, "validation": 0.625}
    for table, _ in (table_of("run", part="validation_2"), table_of("run/episodes/validation_2.jsonl")):
        assert [reward["mean"] for reward in table["rewards"]] == [0.75]
        assert "saved only 2 of these 4" in table["note"]
    assert table_of("run", part="step_2")[0]["note"] == ""
