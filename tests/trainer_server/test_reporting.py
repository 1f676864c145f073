"""The trainer's rows of metrics, and their copies in trackers."""

import subprocess
import sys

import pytest

from tests.support.sandboxes import require
from trainer_server import metrics
from trainer_server.data.rollouts import Outcome

RESUMED = """
from trainer_server.config import TrainerConfig
from trainer_server.trackers import Trackers

config = TrainerConfig(model_server="model", sources={"a": {"agent": "a"}}, output_dir="run", wandb={}, swanlab={})
config.folder.mkdir()
trackers = Trackers(config, "id", {}, 2, [{"step": 1, "before_the_resume": 1.0}])
trackers.add({"step": 2, "after_the_resume": 2.0})
trackers.close()
"""


def test_a_verifiers_metric_is_kept_beside_the_trainers_of_that_name():
    outcome = Outcome(None, rows=[{"reward": 1, "metrics": {"kl": 7, "scored": 8, "length": 9}}])
    row = metrics.beside(metrics.of_outcomes([outcome]), {"kl": 0.5})
    expected = {"kl": 0.5, "verifier/kl": 7, "scored": 1, "verifier/scored": 8, "length": 9}
    assert {name: row[name] for name in expected} == expected


@pytest.mark.training
def test_trackers_follow_the_environment_and_a_resumed_one_has_the_whole_curve(project):
    require("namespaces")
    offline = {"WANDB_MODE": "offline", "SWANLAB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    # Without a network, in case one of them went online after all.
    command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$0" -c "$1"', sys.executable, RESUMED]
    subprocess.run(command, env=project.env | offline | {"HOME": str(project.folder)}, check=True)
    for pattern in ("run/wandb/offline-run-*/*.wandb", "run/swanlab/*/*.swanlab"):
        written = next(project.folder.glob(pattern)).read_bytes()
        assert b"before_the_resume" in written and b"after_the_resume" in written
