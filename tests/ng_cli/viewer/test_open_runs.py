"""Several runs, sweeps, and how their settings differ."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest

from ng_cli.viewer.open_runs import OpenRuns
from ng_cli.viewer.overview import closing_figures, differences
from ng_core.protocol.errors import UsageError
from tests.support.browser import scored
from tests.support.project import REPOSITORY

TRAINED = REPOSITORY / "tests/trainer_server/format_1/run"


def open_runs(*paths):
    runs = OpenRuns(list(map(Path, paths)), 10_000)
    asyncio.run(runs.refresh())
    return runs


def write_sweep(project, count):
    runs = [{"name": f"seed={n}", "path": f"seed={n}/rollouts.jsonl", "overrides": {"seed": n}} for n in range(count)]
    project.write("sweep/sweep.json", json.dumps({"format_version": 1, "runs": runs}))


def test_a_sweep_is_followed_as_its_runs_begin_and_are_added(project):
    write_sweep(project, 2)
    runs = open_runs("sweep")
    assert [(state["name"], state["problems"]) for state in runs.states()] == [("seed=0", []), ("seed=1", [])]
    assert differences(list(runs)) == [{"name": "seed", "values": ["0", "1"]}]
    project.write("sweep/seed=1/rollouts.jsonl", [scored(0, 0.5)])
    write_sweep(project, 28)
    asyncio.run(runs.refresh())
    assert [state["key"] for state in runs.states()[25:]] == ["z", "aa", "ab"]
    assert closing_figures(runs.run("b"))["reward"]["mean"] == 0.5
    project.write("sweep/sweep.json", "{")
    asyncio.run(runs.refresh())
    assert "is not as a sweep writes it" in runs.states()[0]["problems"][0]
    with pytest.raises(UsageError, match="is not as a sweep writes it"):
        open_runs("sweep")


def test_settings_have_the_names_of_overrides_and_edited_code_is_a_difference(project):
    for name in "ab":
        shutil.copytree(TRAINED, name)
    config = Path("b/run_config.yaml")
    config.write_text(config.read_text().replace("0.002", "1.0e-5").replace("dir: run", "dir: b") + "seed: 1\n")
    record = Path("b/run.json")
    record.write_text(record.read_text().replace("2afdb0d91bda2625", "edited"))
    assert {row["name"]: row["values"] for row in differences(list(open_runs("a", "b")))} == {
        "trainer.learning_rate": ["0.002", "1e-05"],
        "env.entrypoint (SHA-256)": ["2afdb0d91bda2625", "edited"],
        "seed": [None, "1"],
    }


def test_a_branch_finds_its_parent_after_a_move(project):
    shutil.copytree(TRAINED, "moved")
    run_id = json.loads((TRAINED / "checkpoints/step_2/trainer_state.json").read_text())["id"]
    project.write("branch/run.json", json.dumps({"parent": {"path": "/gone", "id": run_id, "step": 2}}))
    assert open_runs("branch", "moved").states()[0]["parent"] == {"key": "b", "path": "/gone", "step": 2}
    assert open_runs("branch").states()[0]["parent"]["key"] is None
