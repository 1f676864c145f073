"""Branches, the best checkpoint and early stopping, through the real mesh."""

import json
import os
import shutil
from pathlib import Path

import pytest

from ng_core.fingerprint import Fingerprint
from ng_core.protocol.errors import UsageError
from tests.support.training import held_out, lines, start_training, write_task
from trainer_server.config import TrainerConfig
from trainer_server.start import find_start
from trainer_server.storage.run_folder import RunFolder

STORED = Path(__file__).with_name("format_1") / "run"
# The second validation is the best.
PEAKS_EARLY = """
    import pathlib
    from ng_core import Environment, Verdict

    class Say(Environment):
        def verify(self, response):
            validations = len(list(pathlib.Path("run/episodes").glob("validation_*")))
            return Verdict(reward=response.final_text.strip() == self.task.colour, metrics={"peak": validations == 1})
"""


def steps_of(folder):
    return {row["step"]: row for row in lines(folder / "metrics.jsonl") if "step_seconds" in row}


def weights_of(folder):
    from safetensors.numpy import load_file

    return load_file(folder / "final/model.safetensors")


@pytest.mark.training
def test_a_branch_with_no_change_equals_the_uninterrupted_run(project, guesser):
    fields = {"save_every": 2, "keep_last": 9, "kl_coefficient": 0.01, "flat_task_rate": 0.3, "groups_per_step": 10}
    write_task(project, guesser, max_steps=7, group_size=3, **fields)
    start_training(project).ends_with(0)
    start_training(project, "+from_checkpoint=run/checkpoints/step_4", "+output_dir=same").ends_with(0)
    run, same = project.folder / "run", project.folder / "same"
    assert list(steps_of(same)) == [5, 6, 7]
    for step, row in steps_of(same).items():
        for name in ("reward_mean", "flat_tasks", "loss", "kl", "grad_norm"):
            assert row[name] == pytest.approx(steps_of(run)[step][name], rel=1e-3, abs=1e-6), (step, name)
        assert row["flat_tasks"] > 0 and row["kl"] > 0
    for name, tensor in weights_of(run).items():
        assert weights_of(same)[name] == pytest.approx(tensor, abs=1e-5)
    parent = json.loads((same / "run.json").read_text())["parent"]
    assert (parent["path"], parent["step"]) == (str(run / "checkpoints/step_4"), 4)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_a_branch_takes_changed_settings_and_outlives_its_parent(project, guesser, lora):
    write_task(project, guesser, max_steps=2, lora=lora)
    start_training(project).ends_with(0)
    branch = ("+from_checkpoint=run", "+output_dir=branch", "+trainer.learning_rate=0", "+trainer.kl_coefficient=0.1")
    refused = start_training(project, *branch, "+max_steps=3", "+trainer.lora={rank:2}").ends_with(2)
    assert ("rank 16" if lora else "holds all weights") in refused.output
    start_training(project, *branch, "+max_steps=3").ends_with(0)
    before = weights_of(project.folder / "run")
    shutil.rmtree(project.folder / "run")
    start_training(project, *branch, "+max_steps=4").ends_with(0)
    assert list(steps_of(project.folder / "branch")) == [3, 4]
    assert steps_of(project.folder / "branch")[3]["kl"] > 0
    assert all((before[name] == tensor).all() for name, tensor in weights_of(project.folder / "branch").items())


@pytest.mark.training
def test_a_run_stops_early_and_keeps_its_best_checkpoint(project, guesser):
    fields = {"validate_every": 1, "keep_last": 1, "best_metric": "val_peak", "early_stopping_patience": 2}
    write_task(project, guesser, max_steps=50, validation_limit=2, **fields)
    project.write("env.py", PEAKS_EARLY)
    assert "checkpoints/step_1" in start_training(project).ends_with(0).stdout
    run = project.folder / "run"
    assert list(held_out(project)) == [0, 1, 2, 3]
    assert sorted(os.listdir(run / "checkpoints")) == ["step_1", "step_3"]
    assert (run / "best").resolve() == run / "checkpoints/step_1"
    assert json.loads((run / "run.json").read_text())["best"] == {"step": 1, "metric": "val_peak", "value": 1}
    assert "before it stopped early" in start_training(project).ends_with(0).output


def start_of(tmp_path, checkpoint, folder="branch", data="other rows", **fields):
    fields = {"from_checkpoint": str(tmp_path / checkpoint), "output_dir": str(tmp_path / folder)} | fields
    config = TrainerConfig(model_server="m", sources={"agent": {}}, **fields)
    fingerprint = Fingerprint(values={"sources.agent.data": data, "sources.agent.weight": 1})
    return find_start(config, RunFolder(config.folder).checkpointer, fingerprint, afresh=False)


def test_a_branch_of_format_1_goes_on_in_the_same_rows_and_starts_other_ones_at_their_beginning(tmp_path):
    shutil.copytree(STORED, tmp_path / "run")
    state = json.loads((STORED / "checkpoints/step_2/trainer_state.json").read_text())
    same = start_of(tmp_path, "run", data=state["fingerprint"]["sources.agent.data"])
    assert (same.step, same.position, same.is_resumed) == (2, state["data"], False)
    assert same.id != same.parent["id"] == state["id"]
    assert start_of(tmp_path, "run", "other").position["drawn"] == {}


@pytest.mark.parametrize(
    ("checkpoint", "fields", "message"),
    [
        ("run/final", {}, "no checkpoint with an optimizer.*model_name"),
        ("run/checkpoints/step_9", {}, "does not exist; that run has step_2"),
        ("run/checkpoints/step_2", {"folder": "run"}, "another folder than its parent's"),
        ("run", {"max_steps": 2}, "is at step 2"),
    ],
)
def test_what_cannot_be_branched_from(tmp_path, checkpoint, fields, message):
    shutil.copytree(STORED, tmp_path / "run")
    with pytest.raises(UsageError, match=message):
        start_of(tmp_path, checkpoint, **fields)
