"""Which files `overwrite` lets a collection and an export replace."""

import asyncio
import json
import shutil

import pytest

from ng_core.config.load import load_config
from ng_core.protocol.errors import UsageError
from rollmesh.collect.export import export
from rollmesh.collect.files import RunFiles
from tests.support.project import REPOSITORY

STORED = REPOSITORY / "tests/ng_cli/collector/format_1"
EXAMPLE = '{"messages": [{"role": "user", "content": "Hi"}], "tools": "null"}\n'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds the runs `out` and `other`."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    shutil.copy("out.jsonl", "other.jsonl")
    shutil.copy("out_run.json", "other_run.json")
    (tmp_path / "other_failures.jsonl").touch()
    return tmp_path


def export_over(target):
    config = load_config([f"+output_jsonl_fpath={target}", "+overwrite=true", "+export.min_reward=0"])
    asyncio.run(export(target.with_name("out.jsonl"), config))


def assert_export_is_refused(target):
    before = target.read_bytes()
    with pytest.raises(UsageError, match="choose another"):
        export_over(target)
    assert target.read_bytes() == before


@pytest.mark.parametrize(
    "name", ["in.jsonl", "mesh.yaml", "out_run.json", "out_metrics.json", "other.jsonl", "other_failures.jsonl"]
)
def test_an_export_replaces_no_file_of_a_run(folder, name):
    assert_export_is_refused(folder / name)


@pytest.mark.parametrize("content", ['{"messages": []}\n', '{"messages": [], "tools": []}\n', EXAMPLE + '{"a": 1}\n'])
def test_an_export_replaces_no_examples_of_the_user(folder, content):
    (folder / "mine.jsonl").write_text(content)
    assert_export_is_refused(folder / "mine.jsonl")


def test_an_earlier_export_that_is_the_runs_dataset_stays(folder):
    dataset = folder / "earlier.jsonl"
    dataset.write_text(EXAMPLE)
    record = json.loads((folder / "out_run.json").read_text())
    (folder / "out_run.json").write_text(json.dumps(record | {"input": str(dataset)}))
    assert_export_is_refused(dataset)


def test_an_export_replaces_an_empty_file_and_an_export(folder):
    target = folder / "examples.jsonl"
    target.touch()
    export_over(target)
    exported = target.read_text()
    assert exported.startswith('{"messages"')
    target.write_text(exported + EXAMPLE)
    export_over(target)
    assert target.read_text() == exported


def test_a_collection_takes_neither_a_copy_of_rollouts_nor_a_file_that_has_a_runs_name(folder):
    shutil.copy("out.jsonl", "backup.jsonl")
    with pytest.raises(UsageError, match="no record says that a run wrote it"):
        RunFiles(folder / "backup.jsonl").__enter__()
    (folder / "out.jsonl").write_text('{"mine":1}')
    with pytest.raises(UsageError, match="does not hold a run's rollouts"):
        RunFiles(folder / "out.jsonl").__enter__()


@pytest.mark.parametrize(
    ("name", "content"),
    [("new.jsonl", ""), ("out.jsonl", '{"reward": 1, "respo'), ("out.jsonl", 'damaged\n{"_ng_task_index": 0}\n')],
)
def test_a_collection_replaces_an_empty_file_and_a_damaged_run(folder, name, content):
    (folder / name).write_text(content)
    with RunFiles(folder / name) as files:
        files.begin({}, afresh=True)
        files.add_rollout({"_ng_task_index": 7, "_ng_rollout_index": 0})
    assert json.loads((folder / name).read_text())["_ng_task_index"] == 7
