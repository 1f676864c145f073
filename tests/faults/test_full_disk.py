"""Writes that a run seldom has in progress at the moment when its disk fills up."""

import contextlib
import subprocess

import psutil
import pytest

from tests.faults.storm import Disk
from tests.support.project import mesh, request, wait_for
from tests.support.training import lines
from trainer_server.storage.run_folder import RunFolder

pytestmark = pytest.mark.faults


@pytest.fixture
def disk(project):
    with Disk(project.folder / "disk", 1) as disk:
        yield disk


def test_a_checkpoint_names_the_cause(disk):
    import torch

    with pytest.raises(OSError, match="No space left on device"):
        RunFolder(disk.folder).checkpointer.save_checkpoint(
            {"step": 1}, lambda to: torch.save(torch.zeros(2**20), to / "a.pt")
        )
    assert [path.name for path in disk.folder.iterdir()] == [".lock"]


def test_a_failure_that_is_cut_short_does_not_spoil_the_next(disk):
    folder = RunFolder(disk.folder)
    with disk.full(spare=4096), pytest.raises(OSError):
        folder.add_failure({"response": "x" * 10000})
    folder.add_failure({"step": 1})
    assert lines(disk.folder / "failures.jsonl") == [{"step": 1}]


def test_a_mesh_whose_own_output_goes_to_a_full_disk_goes_on(project):
    project.write("mesh.yaml", mesh())
    argv, head = [project.bin / "ng_run", "+config_paths=[mesh.yaml]"], "http://127.0.0.1:11000"

    def first_server():
        assert running.poll() is None
        with contextlib.suppress(ConnectionError):
            return request(f"{head}/health").status == 200 and request(f"{head}/server_instances").json[0]["pid"]

    with open("/dev/full", "w") as full, subprocess.Popen(argv, env=project.env, stdout=full, stderr=full) as running:
        try:
            psutil.Process(killed := wait_for(first_server)).kill()
            wait_for(lambda: first_server() not in (killed, False, None))
        finally:
            running.kill()
