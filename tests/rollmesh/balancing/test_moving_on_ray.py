"""Samplers that span nodes, and GPUs that move between nodes, on a real Ray cluster."""

import sys

import pytest

from tests.support.backends import save_random_model
from tests.support.models import SMOL, SUPPORT, engine_fields
from tests.support.project import wait_for
from tests.support.ray_cluster import ProjectOn, launcher_of, two_nodes
from tests.support.slow_sampling import moves, splits, until, write_slow_task
from tests.support.training import lines, start_training, step_rows, write_task

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

TWO_NODES = {"n_nodes": 2, "n_gpus_per_node": 2}
SLOW_SGLANG = """
    import asyncio
    from models_servers.sglang_model import app

    class Slow(app.SGLangModel):
        one_at_a_time = asyncio.Lock()

        async def chat(self, request, caller):
            async with self.one_at_a_time:
                await asyncio.sleep(0.6 / self.config.engines)
            return await super().chat(request, caller)
"""
SLOW_LOSS = """
    import time

    def loss(logprobs, start, sampler, advantages):
        time.sleep(4)
        return -advantages * logprobs
"""


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as machines:
        yield machines


@pytest.fixture
def project(cluster, tmp_path):
    with ProjectOn(cluster[0], tmp_path) as project:
        project.env["GLOO_SOCKET_IFNAME"] = "eth0"
        yield project
    wait_for(lambda: not any(machine.servers() for machine in cluster), 120)


def stop(project, training):
    launcher_of(training).terminate()
    training.process.wait(300)
    rows = step_rows(project)
    assert [(row["step"], row["scored"], row["failed"]) for row in rows] == [(n + 1, 8, 0) for n in range(len(rows))]
    assert lines(project.folder / "run/failures.jsonl") == []
    assert "restarting" not in training.stderr


def test_slow_sampling_spreads_the_engines_over_both_nodes(cluster, project, guesser):
    for name, line in (("python", f'exec {sys.executable} {SUPPORT / "gpu_stand_in.py"} "$@"'), ("ninja", "")):
        project.write(f"bin/{name}", f"#!/bin/sh\n{line}\n").chmod(0o755)
    logs = [project.write(f"orders_{node}", "") for node in (0, 1)]
    variables = [{"node_ranks": node, "env_vars": [{"STAND_IN_LOG": str(logs[node])}]} for node in (0, 1)]
    groups = [{"label": "all", "node_ranks": "all", "env_configs": variables}]
    write_slow_task(project, guesser, TWO_NODES | {"node_groups": groups}, max_logprob_gap=None)
    project.write("slow.py", SLOW_SGLANG)
    sampler = f"+model={{launch:true,engine_python:{project.folder}/bin/python}}"
    project.write(
        "auto.yaml", {"cluster": {"component_placement": {"actor,rollout": {"node_group": "all", "placement": "auto"}}}}
    )
    training = project.start("ng_train", "+config_paths=[mesh.yaml,auto.yaml]", sampler, "~model.device")

    until(training, lambda: splits(project).count((1, 3)) >= 3)
    head, worker = cluster
    engines = [[p.environ()["CUDA_VISIBLE_DEVICES"] for p in m.processes("gpu_stand_in")] for m in (worker, head)]
    assert list(map(sorted, engines)) == [["7"], ["4", "5"]]
    assert ("model" in worker.servers(), "model.1" in head.servers()) == (True, True)
    stop(project, training)

    step = moves(project)[0]["step"]
    assert splits(project)[step - 1 : step + 1] == [(2, 2), (1, 3)]
    for log in logs:
        orders = [line.split() for line in log.read_text().splitlines()]
        loaded = [weights for order, weights in orders if order == "load"]
        sampled = {weights for order, weights in orders if order == "sample"}
        assert len(set(loaded)) >= 3 and sampled and sampled <= set(loaded)


def test_a_slow_update_gives_the_trainer_a_further_node(cluster, project, guesser):
    project.write("slow_loss.py", SLOW_LOSS)
    write_slow_task(project, guesser, TWO_NODES, loss="slow_loss.py:loss")
    project.write("run/check/metrics.jsonl", [{"sample_seconds": 9, "update_seconds": 1}])
    training = start_training(project, "+cluster.component_placement={actor:auto,rollout:auto,env:1}")

    until(training, lambda: splits(project).count((2, 1)) >= 2)
    assert all(machine.processes("trainer_server.distributed.rank") for machine in cluster)
    stop(project, training)
    assert splits(project)[0] == (1, 2)
    assert all(row["logprob_abs_diff"] < 1e-3 for row in step_rows(project))


def test_a_broadcast_reaches_the_real_sglang_on_both_nodes(project):
    shape = {"vocab_size": 49152, "hidden_size": 64, "head_dim": 32, "attention_dropout": 0, "eos_token_id": 2}
    model = save_random_model(project.folder / "qwen", SMOL, "qwen3", shape)
    # A random model earns no reward, so it is the entropy term that moves its weights.
    learning = {"entropy_coefficient": 1, "learning_rate": 0.01, "groups_per_step": 4, "group_size": 4}
    write_task(project, model, engine=("sglang_model", engine_fields("sglang")), weight_sync="broadcast", **learning)
    placement = "+cluster={n_nodes:2,n_gpus_per_node:0,component_placement:{actor:0,rollout:all}}"
    training = start_training(project, placement, "+max_steps=3", "+trainer.validation_limit=1").ends_with(0, 1700)

    # A replica that had missed a version would fail its rollouts, or sample with other log-probs.
    assert [(row["scored"], row["logprob_abs_diff"] < 1e-3) for row in step_rows(project)] == [(16, True)] * 3
    assert "weights go to model by broadcast" in training.stderr
    for replica in ("model", "model.1"):
        assert "Prefill batch" in (project.folder / f"run/logs/{replica}.log").read_text()
