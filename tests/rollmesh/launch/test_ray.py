"""The Ray launcher, on real clusters."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.project import mesh, wait_for
from tests.support.ray_cluster import HEAD, WORKER, Machine, ProjectOn, launcher_of, two_nodes
from tests.support.training import HELD, held_out, step_rows, write_task

pytestmark = [pytest.mark.ray, pytest.mark.timeout(900)]

GROUP = "n_nodes:3,n_gpus_per_node:4,node_groups:[{label:a,node_ranks:0}]"
# The first rollouts are scored at once. The others wait in their tool until the test lets them go.
GATED = """
    import asyncio, os, pathlib
    from ng_core import Environment, tool

    class Gated(Environment):
        @tool
        async def get_weather(self, city: str):
            while self.task.n >= 4 and not os.path.exists("go"):
                pathlib.Path(f"waiting_{self.task.n}").touch()
                await asyncio.sleep(0.1)

        def verify(self, response): return 1
"""


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as machines:
        yield machines


@pytest.fixture
def project(cluster, tmp_path):
    with ProjectOn(cluster[0], tmp_path) as project:
        yield project
    wait_for(lambda: not any(machine.servers() for machine in cluster), 120)


def test_placed_servers_get_their_nodes_gpus_and_die_with_the_launcher(cluster, project):
    project.env |= {"NG_MESH_TOKEN": "canary-mesh", "HF_TOKEN": "canary-hub"}
    placement = {"n_nodes": 2, "n_gpus_per_node": 2, "component_placement": {"rollout": "0-1:0", "env": 3}}
    model = {"openai_model": {"model_name": "m", "api_key": "canary-key", "base_url": "http://127.0.0.1:9/v1"}}
    running = project.start_mesh(mesh(model, agent={"host": WORKER}, cluster=placement))

    head, worker = (machine.servers() for machine in cluster)
    seen = {key: process.environ()["CUDA_VISIBLE_DEVICES"] for key, process in (head | worker).items()}
    first, second = ("4,5", "7") if "model" in head else ("6,7", "5")
    assert seen == {"model": first, "env": second, "agent": ""}
    assert worker["agent"].environ()["HF_TOKEN"] == "canary-hub"

    before = project.urls(running)
    worker["agent"].kill()
    wait_for(lambda: "agent was killed by signal 9" in running.stderr)
    wait_for(lambda: project.start("ng_status", f"+head_server.url={running.head}").process.wait() == 0, 120)
    assert project.urls(running) == before

    assert not any(machine.processes("canary") for machine in cluster)
    # A worker node keeps its logs at the head's path.
    logs = b"".join(machine.logs() for machine in cluster)
    assert b"ServerHost" in logs and b"canary" not in logs
    assert "canary" not in running.output
    launcher_of(running).kill()
    wait_for(lambda: not any(machine.servers() or machine.processes("ray::ServerHost") for machine in cluster), 120)


def test_node_groups_name_machines_and_set_their_variables(cluster, project):
    python = project.write("python", f'#!/bin/sh\nTHROUGH=wrapper exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    own = {"node_ranks": 1, "env_vars": [{"KIND": 4090}, {"PATH": "/first"}], "python_interpreter_path": str(python)}
    groups = [{"label": "big", "node_ranks": 0}, {"label": 4090, "node_ranks": 1, "env_configs": [own]}]
    places = {"rollout": (4090, 1), "env": ("big", 0), "agent": ("node", 1)}
    placement = {name: {"node_group": group, "placement": ranks} for name, (group, ranks) in places.items()}
    block = {"num_nodes": 2, "n_gpus_per_node": 2, "node_groups": groups, "component_placement": placement}
    running = project.start_mesh(mesh(cluster=block))

    head, worker = ({key: process.environ() for key, process in machine.servers().items()} for machine in cluster)
    names = ("CUDA_VISIBLE_DEVICES", "KIND", "THROUGH")
    assert [{key: [*map(node[key].get, names)] for key in node} for node in (head, worker)] == [
        {"model": ["5", "4090", "wrapper"], "agent": ["", None, None]},
        {"env": ["6", None, None]},
    ]
    assert head["model"]["PATH"] == f"/first:{head['agent']['PATH']}"
    launcher_of(running).send_signal(signal.SIGTERM)
    running.ends_with(0)


def test_a_trainers_ranks_span_both_nodes(cluster, project, guesser):
    project.env["GLOO_SOCKET_IFNAME"] = "eth0"
    write_task(project, guesser, groups_per_step=2)
    project.write("env.py", HELD)
    placement = "+cluster={n_nodes:2,n_gpus_per_node:0,component_placement:{actor:all,rollout:1}}"
    training = project.start(
        "ng_train", "+config_paths=[mesh.yaml]", placement, "+max_steps=2", "+env.entrypoint=env.py"
    )
    ranks = "trainer_server.distributed.rank"
    wait_for(lambda: "The trainer is at" in training.stdout or training.process.poll() is not None, 240)
    assert all(machine.processes(ranks) for machine in cluster), training.output
    project.write("go", "")
    training.ends_with(0)
    assert [(row["step"], row["logprob_abs_diff"] < 1e-3) for row in step_rows(project)] == [(1, True), (2, True)]
    assert set(held_out(project)) == {0, 2}
    wait_for(lambda: not any(machine.processes(ranks) for machine in cluster))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("+cluster={n_nodes:3,n_gpus_per_node:2,component_placement:{env:0}}", "3 nodes with 2 GPUs, but Ray has 2"),
        (f"+cluster={{{GROUP},component_placement:{{env:0}}}}", "has 2 GPUs, not 4"),
        (f"+cluster={{{GROUP},component_placement:{{env:8}}}}", "RLINF_NODE_RANK=2"),
        (f"+cluster.ray_address={HEAD}:9", "no Ray cluster answers"),
    ],
)
def test_what_the_cluster_cannot_serve_is_refused(project, argument, message):
    project.write("mesh.yaml", mesh(head_server={"port": 0}))
    assert message in project.run("ng_run", "+config_paths=[mesh.yaml]", argument, status=2).stderr


def test_without_a_cluster_a_private_one_is_started_on_loopback(tmp_path):
    with Machine() as machine, ProjectOn(machine, tmp_path, address=None) as project:
        # As for a user who has no token, and has turned Ray's check off for some other cluster.
        del project.env["RAY_AUTH_TOKEN"]
        project.env |= {"RAY_AUTH_MODE": "disabled", "HOME": str(tmp_path)}
        running = project.start_mesh(mesh())
        project.prompts(2)
        project.collect(via=running)
        project.assert_each_scored_once(2)
        assert machine.listening_on() <= {"127.0.0.1", "[::ffff:127.0.0.1]"}

        [raylet] = machine.processes("raylet/raylet")
        address = re.search(r"--gcs-address=(\S+)", " ".join(raylet.cmdline()))[1]
        ask = f"import ray._raylet as r; r.GcsClient('{address}').internal_kv_get(b'key')"
        argv = [*machine.inside(tmp_path), sys.executable, "-c", ask]
        without_token = subprocess.run(argv, env=project.env, capture_output=True, text=True)
        assert "AuthenticationError" in without_token.stderr
        for private in (tmp_path / ".ray/auth_token", *machine.folder.iterdir()):
            assert private.stat().st_mode & 0o077 == 0, private

        launcher_of(running).send_signal(signal.SIGTERM)
        running.ends_with(0)
        wait_for(lambda: not machine.processes("python") and not machine.processes("gcs_server"), 120)


def test_a_cluster_whose_address_another_user_has_left_is_not_joined(tmp_path):
    with Machine() as machine, ProjectOn(machine, tmp_path, address=None) as project:
        left = project.write(machine.folder / "ray/ray_current_cluster", "127.0.0.1:9")
        project.write("mesh.yaml", mesh())
        assert "answers at 127.0.0.1:9" in project.run("ng_run", "+config_paths=[mesh.yaml]", status=2).stderr
        os.chown(left, os.getuid() + 1, -1)
        running = project.start("ng_run", "+config_paths=[mesh.yaml]")
        wait_for(lambda: "Starting Ray" in running.stderr or running.process.poll() is not None)
        assert "Starting Ray on this machine" in running.stderr


# Last, because it costs the cluster its worker.
def test_a_collection_finishes_although_the_worker_node_is_killed(cluster, project):
    head, worker = cluster
    project.write("env.py", GATED)
    project.write("mesh.yaml", mesh(resources={"gated": {"entrypoint": "env.py"}}))
    project.prompts(12)
    collector = project.start_collector()
    wait_for(lambda: len(list(project.folder.glob("waiting_*"))) == 8 or collector.process.poll() is not None, 200)
    moved = set(worker.servers())
    assert moved and head.servers(), collector.output

    worker.kill()
    project.write("go", "")
    collector.ends_with(0)
    project.assert_each_scored_once(12)
    assert set(re.findall(rf"(\w+) was lost with its Ray worker on the node at {WORKER}", collector.stderr)) == moved
