"""The script behind `make gpu-check`, as far as a CPU can run it."""

import subprocess
import sys

import pytest

from benchmarks.gpu_check.workload import WORKLOADS, Card
from tests.support.project import REPOSITORY


def test_the_floors_of_an_h100():
    card = Card("H100", 3.0e12, 798e12)
    assert WORKLOADS["0.6B"].floor(card) == pytest.approx((0.9, 0.3), abs=0.05)
    assert WORKLOADS["4B"].floor(card) == pytest.approx((2.3, 1.4), abs=0.05)


@pytest.mark.kernels
def test_it_times_steps_and_reports_both_gaps(tmp_path):
    flags = ["--device", "cpu", "--workloads", "tiny", "--skip", "tests", "trl", "--logs", str(tmp_path)]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_check", *flags], cwd=REPOSITORY, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for text in ("times the floor", "through shared memory", "weight sync", "In float16 the sampler-trainer gap is"):
        assert text in done.stdout
