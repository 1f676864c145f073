"""Writes that a run seldom has in progress at the moment when its disk fills up."""

import subprocess

import psutil
import pytest

from tests.faults.storm import Disk
from tests.support.project import mesh, request, wait_for
from tests.support.training import lines
from trainer_server.run_folder import RunFolder

pytestmark = pytest.mark.faults


@pytest.fixture
def disk(project):
    with Disk(project.folder / "disk", 1) as disk:
        yield disk


def test_a_checkpoint_names_the_cause(disk):
    import torch

    with pytest.raises(OSError, match="No space left on device"):
        RunFolder(disk.folder).save_checkpoint({"step": 1}, lambda to: torch.save(torch.zeros(2**20), to / "a.pt"), 1)
    assert list((disk.folder / "checkpoints").iterdir()) == []


def test_a_failure_that_is_cut_short_does_not_spoil_the_next(disk):
    folder = RunFolder(disk.folder)
    with disk.full(spare=4096), pytest.raises(OSError):
        folder.add_failure({"response": "x" * 10000})
    folder.add_failure({"step": 1})
    assert lines(disk.folder / "failures.jsonl") == [{"step": 1}]
