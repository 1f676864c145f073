"""ng_run, ng_serve, ng_status and the head server."""

import os
import re
import signal
import socket
import stat
import sys

import psutil
import pytest
import yaml

from ng_core.config.load import load_config
from ng_core.protocol.errors import UsageError
from rollmesh.launch.choice import launcher_for
from tests.support.project import alive, free_port, mesh, request, wait_for

pytestmark = pytest.mark.lifecycle

# A tool that starts a process of its own and then holds the interpreter's lock, or just sleeps.
STUBBORN = """
    import pathlib, subprocess, time
    from ng_core import Environment, tool

    class Stubborn(Environment):
        @tool
        def get_weather(self, city: str):
            subprocess.Popen(["sleep", "90"])
            pathlib.Path("in_tool").touch()
            return time.sleep(90) if self.task.how == "sleeping" else 9**9**9**9

        def verify(self, response): return 1
"""
OWN = {"mine": {"entrypoint": "env.py"}}
ASK = {"responses_create_params": {"input": "Weather?"}}


def test_a_mesh_starts_reports_and_stops(project):
    running = project.start_mesh(mesh(agent={"replicas": 2}))
    instances = request(f"{running.head}/server_instances").json
    assert [(i["process_name"], i["server_type"], i["status"]) for i in instances] == [
        ("model", "responses_api_models", "ready"),
        ("env", "resources_servers", "ready"),
        ("agent", "responses_api_agents", "ready"),
        ("agent", "responses_api_agents", "ready"),
    ]
    assert {i["pid"] for i in instances} == {process.pid for process in running.descendants()}
    assert request(f"{running.head}/health").status == 200
    assert yaml.safe_load(request(f"{running.head}/global_config_dict_yaml").json)["env"] == mesh()["env"]
    status = project.run("ng_status", f"+head_server.url={running.head}")
    assert all(i["url"] in running.stdout and i["url"] in status.stdout for i in instances)

    processes = running.descendants()
    running.process.send_signal(signal.SIGINT)
    running.ends_with(0)
    assert not alive(processes)
    assert "no head server answers" in project.run("ng_status", f"+head_server.url={running.head}", status=1).stderr


@pytest.mark.parametrize("argument", ["+agent.max_stpes=3", "+x.resource_servers.example_counter={}", "+limt=5"])
def test_a_misspelling_exits_2_before_anything_starts(project, argument):
    project.write("mesh.yaml", mesh())
    result = project.run("ng_run", "+config_paths=[mesh.yaml]", argument, status=2)
    assert re.search(r"command line: .* did you mean '(max_steps|resources_servers|limit)'", result.stderr)
    assert not (project.folder / "results").exists()


@pytest.mark.parametrize("owner", ["env", "head_server"])
def test_a_taken_port_is_named(project, owner):
    project.write("mesh.yaml", mesh(head_server={"port": 0}))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = project.run("ng_run", "+config_paths=[mesh.yaml]", f"+{owner}.port={port}", status=2)
    assert f"{owner}: port {port} " in result.stderr
    assert "ready" not in result.stdout.lower()


@pytest.mark.slow
def test_twelve_meshes_start_at_once(project):
    project.write("mesh.yaml", mesh())
    meshes = [project.start("ng_run", "+config_paths=[mesh.yaml]", "+head_server.port=0") for _ in range(12)]
    assert [request(f"{running.ready().url('agent')}/run", ASK).json["reward"] for running in meshes] == [1] * 12


@pytest.mark.parametrize(
    ("number", "how"), [(signal.SIGINT, "sleeping"), (signal.SIGKILL, "sleeping"), (signal.SIGKILL, "computing")]
)
def test_no_process_outlives_the_launcher(project, number, how):
    project.write("env.py", STUBBORN)
    project.prompts(1, how=how)
    running = project.start_mesh(mesh(resources=OWN))
    project.start_collector(via=running)
    wait_for((project.folder / "in_tool").exists)
    processes = [psutil.Process(running.process.pid), *running.descendants()]
    assert len(processes) == 5
    running.process.send_signal(number)
    wait_for(lambda: not alive(processes), seconds=5)


def test_a_killed_server_comes_back_at_its_address_while_callers_queue(project):
    running = project.start_mesh(mesh())
    before = running.instance("env")
    os.kill(before["pid"], signal.SIGKILL)
    wait_for(lambda: running.instance("env")["restarts"])
    assert request(f"{before['url']}/health").status == 200
    assert running.instance("env")["pid"] != before["pid"]
    assert "env was killed by signal 9" in running.stderr


def test_a_frozen_server_is_replaced(project):
    running = project.start_mesh(mesh(), "+unresponsive_timeout=3")
    os.kill(running.instance("model")["pid"], signal.SIGSTOP)
    assert request(f"{running.url('agent')}/run", ASK).json["reward"] == 1
    assert "model was silent for 3 s" in running.stderr


def lifespan_that(action):
    return f"""
        import asyncio, contextlib, os, pathlib, time
        from ng_core import Environment

        class Mine(Environment):
            @classmethod
            @contextlib.asynccontextmanager
            async def lifespan(cls, config):
                print("[bold]last words \\x1b[2J")
                {action}
                yield

            def verify(self, response): return 1
    """


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("asyncio.get_running_loop().call_later(0.3, os._exit, 7)", "env keeps dying"),
        ("os._exit(7)", "env did not start"),
    ],
)
def test_a_hopeless_server_stops_the_mesh_with_its_last_lines(project, action, message):
    project.write("env.py", lifespan_that(action))
    project.write("mesh.yaml", mesh(resources=OWN, head_server={"port": 0}, max_restarts=2))
    result = project.run("ng_run", "+config_paths=[mesh.yaml]", status=1)
    as_text = "[bold]last words \\x1b[2J"
    assert f"[env] {as_text}" in result.stderr
    assert as_text in result.stderr.partition(message)[2]
    assert "exited with status 7" in result.stderr
    assert as_text in (project.folder / "results/logs/env.log").read_text()


def test_the_head_is_healthy_only_when_all_are_ready(project):
    project.write("env.py", lifespan_that("while not pathlib.Path('go').exists(): time.sleep(0.05)"))
    project.write("mesh.yaml", mesh(resources=OWN))
    port = free_port()
    running = project.start("ng_run", "+config_paths=[mesh.yaml]", f"+head_server.port={port}")
    wait_for(lambda: "last words" in running.stderr)
    assert request(f"http://127.0.0.1:{port}/health").status == 503
    assert "starting" in project.run("ng_status", f"+head_server.port={port}", status=1).stdout
    project.write("go", "")
    assert request(f"{running.ready().head}/health").status == 200


def test_another_interpreter_may_have_what_ours_lacks(project):
    project.write("elsewhere/only_there.py", "REWARD = 0.25")
    project.write("python", f'#!/bin/sh\nPYTHONPATH=elsewhere exec {sys.executable} "$@"\n').chmod(0o755)
    source = """
        import ng_core, only_there

        class Mine(ng_core.Environment):
            def verify(self, response): return only_there.REWARD
    """
    project.write("env.py", source)
    running = project.start_mesh(mesh(resources={"mine": {"entrypoint": "env.py", "python": "./python"}}))
    assert request(f"{running.url('agent')}/run", ASK).json["reward"] == 0.25


def test_an_interpreter_without_rollmesh(project):
    project.write("python", f'#!/bin/sh\nexec {sys.executable} -S "$@"\n').chmod(0o755)
    project.write("mesh.yaml", mesh(agent={"python": "./python"}, head_server={"port": 0}))
    assert (
        "Rollmesh is not installed for its python"
        in project.run("ng_run", "+config_paths=[mesh.yaml]", status=2).stderr
    )


def test_a_users_own_resources_servers_folder_does_not_shadow_ours(project):
    project.env["PYTHONPATH"] = str(project.folder)
    project.write("resources_servers/__init__.py", "raise ImportError('shadowed')")
    project.write("resources_servers/mine/rules.py", "REWARD = 0.5")
    project.write(
        "resources_servers/mine/app.py",
        """
        from ng_core import Environment
        from resources_servers.mine.rules import REWARD

        class Mine(Environment):
            def verify(self, response): return REWARD
        """,
    )
    running = project.start_mesh(mesh(resources={"mine": {"entrypoint": "app.py"}}, built_in=mesh()["env"]))
    assert request(f"{running.url('agent')}/run", ASK).json["reward"] == 0.5


def test_off_loopback_everything_but_health_needs_the_token(project):
    running = project.start_mesh(mesh(), "+default_host=0.0.0.0")
    file = project.folder / "user_config/rollmesh/mesh_token"
    token = file.read_text().strip()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    right = {"Authorization": f"Bearer {token}"}
    for url in (running.head, *(running.instance(key, headers=right)["url"] for key in ("model", "env", "agent"))):
        assert request(f"{url}/health").status == 200
        assert request(f"{url}/metrics", headers=right).status == 200
        assert request(f"{url}/docs", headers={"Authorization": "Bearer wrong"}).status == 401
        assert "NG_MESH_TOKEN" in request(f"{url}/metrics").json["error"]["message"]
    project.prompts(2)
    project.collect(via=running)
    project.assert_each_scored_once(2)
    assert token not in running.output
    project.env["NG_MESH_TOKEN"] = "wrong-token"
    assert "token is missing or wrong" in project.collect(via=running, status=2).stderr


def test_ng_serve_in_any_order_and_a_server_that_moves(project):
    def serve(key):
        return project.start("ng_serve", "+config_paths=[mesh.yaml]", f"+server={key}").ready()

    project.write("mesh.yaml", mesh(head_server={"port": free_port()}))
    project.prompts(4)
    serve("agent"), serve("model")
    head, env = serve("head_server"), serve("env")
    project.collect("+limit=2", via=head)
    old_url = head.url("env")
    env.process.kill()
    serve("env")
    project.collect(via=head)
    project.assert_each_scored_once(4)
    assert head.url("env") != old_url
    assert (
        "did you mean 'agent'" in project.run("ng_serve", "+config_paths=[mesh.yaml]", "+server=agnt", status=2).stderr
    )


def test_one_model_shared_by_agents_that_have_no_resources_server(project, upstream):
    agent = {"responses_api_agents": {"simple_agent": {"model_server": {"name": "policy_model"}}}}
    project.write("model.yaml", {"policy_model": {"responses_api_models": {"openai_model": {"model_name": "gpt-4o"}}}})
    project.write("math.yaml", {"math_agent": agent})
    project.write("search.yaml", {"search_agent": agent})
    project.env |= {"OPENAI_BASE_URL": f"{upstream.origin}/v1", "OPENAI_API_KEY": "sk-from-environment"}
    running = project.start("ng_run", "+config_paths=[model.yaml,math.yaml,search.yaml]", "+head_server.port=0").ready()
    for key in ("math_agent", "search_agent"):
        reply = request(f"{running.url(key)}/v1/responses", {"input": "Hello"}).json
        assert reply["output"][0]["content"][0]["text"] == "Cold."
        assert "no resources_server to score with" in request(f"{running.url(key)}/run", ASK).text
    assert {(seen.body["model"], seen.headers["authorization"]) for seen in upstream.seen} == {
        ("gpt-4o", "Bearer sk-from-environment")
    }


def test_ranks_index_the_visible_devices(project):
    project.env["CUDA_VISIBLE_DEVICES"] = "5,GPU-b,2"
    running = project.start_mesh(mesh(cluster={"component_placement": {"rollout": "0-1:0", "env": "1-2"}}))
    seen = {p.cmdline()[-1]: p.environ()["CUDA_VISIBLE_DEVICES"] for p in running.descendants()}
    assert seen == {"model": "5,GPU-b", "env": "GPU-b", "env.1": "2", "agent": ""}
    for more, refusal in (("n_gpus_per_node=4", "this machine shows 3 GPUs"), ("n_nodes=2", "only +launcher=ray")):
        arguments = ("+config_paths=[mesh.yaml]", "+head_server.port=0", "+cluster.component_placement.env=3")
        assert refusal in project.run("ng_run", *arguments, f"+cluster.{more}", status=2).stderr


def test_the_ray_launcher_names_its_extra(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UsageError, match=r"pip install 'rollmesh\[ray\]'"):
        launcher_for(load_config(["+launcher=ray"]))


def test_logs_can_go_to_the_home_folder(project):
    project.env["HOME"] = str(project.folder / "home")
    project.start_mesh({"model": {"responses_api_models": {"mock_model": {}}}}, "+output_dir=~/runs")
    assert (project.folder / "home/runs/logs").is_dir()
