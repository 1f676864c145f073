"""A collection replaces no file but its own, and what it says about going on is safe to follow."""

import json
import os
import shlex
import signal
import subprocess

import pytest

from ng_core.protocol.errors import UsageError
from rollmesh.collect.files import RunFiles
from rollmesh.collect.ownership import refuse_needed_export_target
from tests.support.project import mesh, wait_for

pytestmark = pytest.mark.lifecycle

# The first three rollouts are scored, and the others wait for the test.
HELD = """
    import asyncio, os
    from ng_core import Environment

    class Held(Environment):
        async def verify(self, response):
            while self.task.n >= 3 and not os.path.exists("go"):
                await asyncio.sleep(0.05)
            print(self.task.n, file=open("verified", "a"))
            return 1
"""


def held_collection(project, *arguments, **settings):
    project.write("held.py", HELD)
    project.write("mesh.yaml", mesh({"mock_model": {}}, {"held": {"entrypoint": "held.py"}}, **settings))
    project.prompts(5)
    collector = project.start_collector(*arguments)
    wait_for(lambda: project.lines_so_far() == 3)
    return collector


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("out_metrics.json", '{"accuracy": 0.9}'),
        ("out_run.json", "my notes"),
        ("out.jsonl", '{"mine":1}\n'),
        ("out_failures.jsonl", '{"prompt": "a task that I keep failing"}\n'),
    ],
)
def test_a_users_file_with_one_of_the_runs_names_is_refused(project, name, content):
    project.write("mesh.yaml", mesh())
    project.prompts(1)
    project.write(name, content)
    assert f"{name} exists, and" in project.collect("+overwrite=true", status=2).stderr
    assert [(path.name, path.read_text()) for path in project.folder.glob("out*")] == [(name, content)]


@pytest.mark.parametrize(
    ("first", "second"),
    [("a_failures.jsonl", "a.jsonl"), ("a.jsonl", "a_failures.jsonl"), ("a.ndjson", "a.jsonl")],
)
def test_two_runs_never_share_a_file(project, first, second):
    project.write("mesh.yaml", mesh())
    project.prompts(1)
    project.collect(f"+output_jsonl_fpath={first}")
    before = {path: path.read_bytes() for path in project.folder.glob("a*.*")}
    assert "choose another +output_jsonl_fpath" in project.collect(f"+output_jsonl_fpath={second}", status=2).stderr
    assert {path: path.read_bytes() for path in project.folder.glob("a*.*")} == before


@pytest.mark.parametrize(("arguments", "settings"), [(["+overwrite=true"], {}), ([], {"overwrite": True})])
def test_the_command_that_is_printed_resumes_a_run_that_began_by_overwriting(project, arguments, settings):
    collector = held_collection(project, "+prompt_template=It's $HOME: {prompt}", *arguments, **settings)
    assert "a collector is still writing" in project.run("ng_export", "out.jsonl", status=2).stderr
    collector.process.send_signal(signal.SIGINT)
    command = collector.ends_with(1).stderr.partition("This command resumes the run:\n")[2].splitlines()[0]
    project.write("go", "")
    project.run(*shlex.split(command))
    assert sorted((project.folder / "verified").read_text().split()) == list("01234")


def test_a_run_whose_files_are_moved_stops_and_leaves_their_names_alone(project):
    collector = held_collection(project)
    (project.folder / "out.jsonl").rename(project.folder / "moved.jsonl")
    project.write("out.jsonl", "another run's")
    assert "out.jsonl has been moved or deleted" in collector.ends_with(1).stderr
    assert (project.folder / "out.jsonl").read_text() == "another run's"


def test_what_a_killed_launcher_kept_for_its_servers_is_swept(project):
    collector = held_collection(project)
    [state] = project.folder.glob("out_logs/.state_*")
    collector.process.kill()
    collector.process.wait()
    project.write("out_logs/.state_mine/notes", "")
    assert state.exists()
    project.write("go", "")
    project.collect()
    assert [path.name for path in project.folder.glob("out_logs/.state_*")] == [".state_mine"]


@pytest.mark.parametrize("in_place", [False, True])
def test_an_edit_of_the_output_during_a_run_is_noticed(project, in_place):
    collector = held_collection(project)
    output = project.folder / "out.jsonl"
    if in_place:
        os.truncate(output, 0)
    else:
        subprocess.run(["sed", "-i", "1d", output], check=True)
    project.write("go", "")
    assert "out.jsonl" in collector.ends_with(1).stderr.partition("during the run")[0]


def test_names_with_dots_are_kept_apart(tmp_path):
    for name in ("qwen2.5-7b", "qwen2.5-14b"):
        with RunFiles(tmp_path / name) as files:
            files.begin({"format_version": 2, "fingerprint": {}}, afresh=True)
    assert sorted(path.name for path in tmp_path.glob("*_run.json")) == ["qwen2.5-14b_run.json", "qwen2.5-7b_run.json"]


def test_a_run_that_was_stored_under_the_short_name_resumes(project):
    project.write("mesh.yaml", mesh())
    project.prompts(2)
    project.collect("+output_jsonl_fpath=qwen2.jsonl", "+limit=1")
    (project.folder / "qwen2.jsonl").rename(project.folder / "qwen2.5-7b")
    record = json.loads((project.folder / "qwen2_run.json").read_text())
    del record["suffix"]
    project.write("qwen2_run.json", json.dumps(record))
    project.collect("+output_jsonl_fpath=qwen2.5-7b")
    assert len((project.folder / "qwen2.5-7b").read_text().splitlines()) == 2
    assert RunFiles(project.folder / "qwen2.5-7b").run.name == "qwen2_run.json"
    assert RunFiles(project.folder / "qwen2.5-14b").run.name == "qwen2.5-14b_run.json"


def test_an_export_spares_the_dataset_of_a_run_with_a_dot_in_its_name(project):
    dataset = project.write("chats.jsonl", [{"messages": [], "tools": "[]"}])
    project.write("qwen2.5-7b_run.json", json.dumps({"input": str(dataset)}))
    with pytest.raises(UsageError, match="is the dataset of the run"):
        refuse_needed_export_target(dataset, project.folder / "qwen2.5-7b")
