"""Whole runs with `backend: tinker`."""

import json
import os
import signal

import pytest

from tests.support.project import request, wait_for
from tests.support.tinker import KEY, ON_SKYRL, SERVICES, write_tinker_task
from tests.support.tinker.proxy import FaultyProxy
from tests.support.training import HELD, held_out, lines, start_training, step_rows

pytestmark = pytest.mark.tinker
on_skyrl = pytest.mark.parametrize("tinker_service", [pytest.param("skyrl", marks=ON_SKYRL)], indirect=True)
DEADLY_LOSS = """
    import os, signal

    def loss(logprobs, start, sampler, advantages):
        if not os.path.exists("died") and os.path.exists("run/episodes/step_3.jsonl"):
            open("died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return -advantages * logprobs
"""


def versions_of(project, step, run="run"):
    episodes = [row["episode"] for row in lines(project.folder / f"{run}/episodes/step_{step}.jsonl")]
    return {max(episode["trajectories"][0]["payload"]["sequences"][0]["versions"]) for episode in episodes}


def record_in(folder):
    return json.loads((folder / "tinker.json").read_text())


def test_a_short_run(project, fake_tinker):
    write_tinker_task(
        project, fake_tinker, max_steps=3, groups_per_step=2, save_every=1, keep_last=1, validation_limit=2
    )
    output = start_training(project, "+trainer.keep_best=false").ends_with(0).output
    assert "weights go to model by reference" in output
    rows = step_rows(project)
    assert [versions_of(project, row["step"]) for row in rows] == [{0}, {1}, {2}]
    assert all(row["logprob_abs_diff"] < 1e-4 and row["grad_norm"] > 0 for row in rows)
    saved = {record_in(project.folder / "run" / name)["name"] for name in ("checkpoints/step_3", "final")}
    assert saved < fake_tinker.kept() and len(fake_tinker.kept()) == 3
    assert "telemetry" not in fake_tinker.routes
    written = [file for file in project.folder.rglob("*") if file.is_file() and file.name != "mesh.yaml"]
    assert [file for file in written if KEY.encode() in file.read_bytes()] == []


@on_skyrl
def test_reward_rises_and_the_final_weights_can_be_evaluated(project, tinker_service):
    write_tinker_task(
        project, tinker_service, max_steps=12, learning_rate=3e-3, validation_repeats=3, kl_coefficient=0.01
    )
    start_training(project).ends_with(0, 1500)
    rewards = held_out(project)
    assert rewards[0] < 0.6 and rewards[12] > 0.85, rewards
    rows = step_rows(project)
    assert all(row["logprob_abs_diff"] < 1e-4 for row in rows)
    assert rows[0]["kl"] < 1e-6 < 0.1 < rows[-1]["kl"]
    project.write("in.jsonl", lines(project.folder / "validation.jsonl"))
    project.collect("+model.weights=run/final", "+num_repeats=2")
    assert project.metrics()["mean_reward"] > 0.8


@on_skyrl
def test_a_killed_trainer_goes_on_as_if_nothing_had_happened(project, tinker_service):
    project.write("deadly.py", DEADLY_LOSS)
    before = tinker_service.kept()
    write_tinker_task(project, tinker_service, max_steps=5, save_every=2, loss="deadly.py:loss", validation_limit=2)
    output = start_training(project).ends_with(0, 1500).output
    assert "resuming from run/checkpoints/step_2" in output
    rows = step_rows(project)
    assert [versions_of(project, row["step"]) for row in rows] == [{0}, {1}, {2}, {3}, {4}]
    assert all(row["logprob_abs_diff"] < 1e-4 for row in rows)
    kinds = sorted(name.partition("-")[0] for name in tinker_service.kept() - before)
    assert kinds == ["checkpoint", "checkpoint", "final", "sampler"]

    start_training(project, "+output_dir=undisturbed").ends_with(0, 1500)
    finals = (record_in(project.folder / run / "final")["sampler_weights"] for run in ("run", "undisturbed"))
    killed, whole = map(tinker_service.adapter, finals)
    assert all((killed[name] - whole[name]).abs().max() < 1e-4 for name in whole)


@pytest.mark.slow
def test_a_branch_with_a_teacher_samples_ahead_through_rate_limits(project, fake_tinker):
    config = write_tinker_task(project, fake_tinker, max_steps=1, groups_per_step=2, validation_limit=2)
    start_training(project).ends_with(0)
    with FaultyProxy(fake_tinker.url, asample=[429], optim_step=[429], save_weights_for_sampler=[429]) as proxy:
        project.write("mesh.yaml", config | {"teacher": json.loads(json.dumps(config["model"]))})
        changes = ["+trainer.teacher=teacher", "+trainer.max_staleness=1", f"+model.base_url={proxy.url}"]
        start_training(project, "+output_dir=branch", "+from_checkpoint=run", "+max_steps=3", *changes).ends_with(0)
    rows = [row for row in lines(project.folder / "branch/metrics.jsonl") if "step_seconds" in row]
    assert [(row["step"], row["failed"]) for row in rows] == [(2, 0), (3, 0)]
    assert versions_of(project, 2, "branch") == {1}
    assert proxy.spoilt["optim_step"] == 2 and proxy.spoilt["asample"] > 16


@pytest.mark.slow
def test_a_sampler_that_is_killed_comes_back_with_the_runs_weights(project, fake_tinker):
    config = write_tinker_task(project, fake_tinker, max_steps=1, groups_per_step=2, validation_limit=2)
    start_training(project).ends_with(0)
    project.write("env.py", HELD.replace("class Held", "class Say"))
    mesh = project.start_mesh(config, "+output_dir=branch", "+from_checkpoint=run", "+max_steps=3")
    wait_for(lambda: request(f"{mesh.url('trainer')}/status").json["state"] == "validating")
    os.kill(mesh.instance("model")["pid"], signal.SIGKILL)
    wait_for(lambda: mesh.instance("model")["restarts"] and mesh.instance("model")["status"] == "ready", 240)
    assert request(f"{mesh.url('model')}/weights").json["version"] == 1
    project.write("go", "")
    wait_for(lambda: request(f"{mesh.url('trainer')}/status").json["state"] == "done", 240)
    assert [versions_of(project, step, "branch") for step in (2, 3)] == [{1}, {2}]


@pytest.mark.slow
@pytest.mark.parametrize("tinker_service", SERVICES, indirect=True)
def test_supervised_fine_tuning(project, tinker_service):
    chat = {"messages": [{"role": "user", "content": "say red"}, {"role": "assistant", "content": "blue"}]}
    project.write("chats.jsonl", [chat] * 8)
    data = {"train_fpath": "chats.jsonl", "validation_fpath": "chats.jsonl", "batch_size": 4, "sources": {}}
    write_tinker_task(project, tinker_service, loss="sft", max_steps=6, groups_per_step=8, **data)
    start_training(project).ends_with(0, 1500)
    first, last = (row["val_loss"] for row in lines(project.folder / "run/metrics.jsonl") if "val_loss" in row)
    assert last < first / 2
