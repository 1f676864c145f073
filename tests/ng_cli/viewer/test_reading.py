"""Reading runs, and the tables that are made of them."""

import asyncio
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ng_cli.viewer import queries
from ng_cli.viewer.index import Index
from ng_cli.viewer.queries import Query
from ng_cli.viewer.run import open_run
from ng_cli.viewer.task_list import tasks_of
from ng_core.protocol.errors import UsageError
from rollmesh.results.rows import matcher, preview
from tests.support.browser import failed, opened, scored
from tests.support.project import REPOSITORY


def seen(run):
    asyncio.run(run.refresh())
    return [(entry.line, entry.task, entry.reward) for entry in run.entries()]


def line(row):
    return json.dumps(row).encode() + b"\n"


def test_a_file_is_followed_however_its_writes_are_cut(project):
    path, data = project.write("out.jsonl", ""), line(scored(0)) + line(scored(1, 0.5))
    run = opened(path)
    for end in range(len(data)):
        with path.open("ab") as file:
            file.write(data[end : end + 1])
        whole = (data[: end + 2]).count(b"\n")
        assert seen(run) == [(1, 0, 1), (2, 1, 0.5)][:whole]
        assert run.state()["problems"] == []


def test_a_resumed_or_overwritten_file_is_read_afresh(project):
    path = Path("out.jsonl")
    path.write_bytes(line(scored(0)) + line(scored(1))[:30])
    run = opened(path)
    assert run.state()["unfinished_line"]
    path.write_bytes(line(scored(0)) + line(scored(2)))
    assert seen(run) == [(1, 0, 1), (2, 2, 1)]
    path.write_bytes(b"".join(line(scored(task, 0)) for task in range(3)))
    assert seen(run) == [(1, 0, 0), (2, 1, 0), (3, 2, 0)]
    path.unlink()
    assert seen(run) == []
    assert "No such file" in run.state()["problems"][0]
    path.write_bytes(line(scored(7)))
    assert seen(run) == [(1, 7, 1)]


def test_bad_lines_are_named_and_cost_no_other(project):
    rows = [b"\xef\xbb\xbf" + line(scored(0)), b"[1]\n", b"\r\n", line(scored(1, reply="x" * 30_000)), b"\xff{\n"]
    rows += [b"[" * 5000 + b"\n", line(scored(2, reply="\ud83d", big=10**30, nan=float("nan")))]
    Path("out.jsonl").write_bytes(b"".join(rows))
    run = opened("out.jsonl")
    assert seen(run) == [(1, 0, 1), (7, 2, 1)]
    assert "left out lines 2, 4, 5, 6:" in run.state()["problems"][0]
    assert run.entries()[1].read()["big"] == 10**30


def test_only_failures_that_still_stand_are_shown(project):
    project.write("out.jsonl", [scored(0), scored(1, error="a verifier's own field")])
    project.write("out_failures.jsonl", [failed(0), failed(2, message="first"), failed(2, message="second")])
    entries = opened("out.jsonl").entries()
    assert [(entry.task, entry.outcome) for entry in entries] == [(0, "scored"), (1, "scored"), (2, "failed")]
    assert preview(entries[2].read())["reply"] == "second"


def test_nemo_gyms_rows_are_grouped_by_prompt_and_its_failures_have_no_reward(project):
    rows = [scored(0, 1), scored(1, 1), scored(0, 0), scored(1, 0, _ng_failure_class="judge_failed")]
    ours = ("termination", "agent_ref", "_ng_task_index", "_ng_rollout_index")
    project.write("out.jsonl", [{name: row[name] for name in row if name not in ours} for row in rows])
    entries = opened("out.jsonl").entries()
    assert [(entry.task, entry.reward) for entry in entries] == [(0, 1), (1, 1), (0, 0), (1, None)]
    assert queries.rollouts(entries, Query(), [], {})[0]["rewards"][0]["mean"] == 2 / 3


def test_indexes_may_be_floats_and_a_reward_that_is_no_number_is_no_score(project):
    project.write("out.jsonl", [scored(3.0, 1, 2.0), scored(4, "1"), scored(5, float("nan"))])
    found = [(entry.group, entry.sample, entry.outcome) for entry in opened("out.jsonl").entries()]
    assert found == [("3", 2, "scored"), ("4", 0, "unscored"), ("5", 0, "unscored")]


def test_the_stored_formats_open():
    collected = opened(REPOSITORY / "tests/ng_cli/collector/format_1/out.jsonl")
    assert [entry.outcome for entry in collected.entries()] == ["scored", "scored", "failed"]
    trained = opened(REPOSITORY / "tests/trainer_server/format_1/run")
    assert [entry.part for entry in trained.entries()] == ["validation_0", "step_1", "step_2", "validation_2"]
    assert trained.curves()["reward_mean"] == {1: 0.3125, 2: 0.25}


def test_a_trainers_failure_belongs_to_the_step_that_it_was_sampled_for(project):
    project.write("run/metrics.jsonl", '{"step": 1, "loss": 2}\n{"step": 2, "lo')
    project.write("run/episodes/step_1.jsonl", [scored(4, source="maths")])
    project.write("run/failures.jsonl", [failed(4, 1) | {"step": 0, "source": "maths", "validation": False}])
    run = opened("run")
    assert [entry.group for entry in run.entries()] == ["step_1/maths/4"] * 2
    assert run.curves() == {"loss": {1: 2}}


NAMES = "responses_create_params input response output usage output_tokens role content text reward error type "
NAMES += "agent_ref name termination _ng_task_index _ng_rollout_index _ng_timings seconds step messages prompt"
NAMES += " rewards metrics _ng_verdict_fields advantage old_reward audit_answer"
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["user", "assistant", "\ud800", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES.split()), inner, max_size=4),
    max_leaves=8,
)


@given(st.lists(st.dictionaries(st.sampled_from(NAMES.split()), VALUES), max_size=3))
def test_any_object_is_a_row(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_bytes(b"".join(map(line, rows)))
    list((index := Index(path, "failures", 10**6)).update())
    assert queries.rollouts(index.entries, Query(sort="-reward"), index.fields, {})[0]["total"] == len(rows)
    assert queries.tasks(index.entries, index.entries, Query(sort="mean"))[0]["total"] <= len(rows)
    tasks = asyncio.run(tasks_of(index))
    assert tasks.scored == sum(entry.outcome == "scored" for entry in index.entries)
    assert all(isinstance(preview(entry.read())["prompt"], str) for entry in index.entries)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("out.jsonl", b"\x1f\x8b\x08\x00", "uncompressed UTF-8"),
        ("out.jsonl", json.dumps([scored(0)], indent=1).encode(), "one JSON object a line"),
        ("out.jsonl", line(scored(0)).decode().encode("utf-16"), "UTF-8"),
        ("uot.jsonl", b"", "did you mean 'uot.jsonl'"),
        ("out.jsonl/a.jsonl", b"", "ng_view out.jsonl/a.jsonl"),
    ],
)
def test_what_is_no_run_is_refused(project, name, content, message):
    project.write(name, "").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        open_run(Path("out.jsonl"), 1000)


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_search_finds_values_as_they_read(ensure_ascii):
    row = json.dumps(scored(0, reply='Ärger: "so" \\boxed{5}', verdict=None), ensure_ascii=ensure_ascii).encode()
    found = ["ärger", "ÄRGER:", '"so"', "\\BOXED{5}", "question 0", '"verdict": null']
    assert [text for text in [*found, "verdict", "rewar", "boxed{6}"] if matcher(text)(row)] == found


@pytest.mark.parametrize("text", ['"n_rows":1', '"N_rows": 1.0', 'n_rows":1e0 '])
def test_a_search_for_a_fields_number_finds_only_that_value(text):
    values = [1, 1.0, 12, 1.5, 1e22, -1, 0.1, "1"]
    for separators in ((",", ":"), (", ", ": ")):
        lines = [json.dumps({"n_rows": value, "other": 1}, separators=separators).encode() for value in values]
        assert list(map(matcher(text), lines)) == [True, True] + [False] * 6
    assert matcher(text)(line({"arguments": json.dumps({"n_rows": 1})}))
    assert not matcher(text)(line({"arguments": json.dumps({"n_rows": 12})}))


@given(st.lists(st.floats(-1e99, 1e99), max_size=80))
def test_a_bars_bounds_choose_exactly_its_values(values):
    bars = queries.histogram(values)
    assert [sum(bar["min"] <= value <= bar["max"] for value in values) for bar in bars] == [b["count"] for b in bars]
    assert sum(bar["count"] for bar in bars) == len(values)
