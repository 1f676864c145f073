"""Images, Compose, and what is left after a fault."""

import os
import signal
import subprocess

import psutil
import pytest

from resources_servers.sandbox import leftovers
from tests.support.project import mesh, request, wait_for
from tests.support.sandboxes import (
    BASE,
    Opened,
    in_docker,
    require,
    require_compose_2,
    sandbox_block,
    script,
    terminal_bench_task,
)

pytestmark = pytest.mark.docker
PASSES = "def test_it(): assert open('/app/done')"


@pytest.fixture(autouse=True)
def docker():
    require("docker")


def terminal_mesh(scripts, sandbox=None, **fields):
    environment = {"terminal_bench": {"sandbox_server": "sandbox", **fields}}
    return mesh({"mock_model": {"scripts": scripts}}, environment, sandbox=sandbox_block(**sandbox or {}))


@pytest.mark.slow
def test_32_rollouts_at_once_share_one_build_outlive_a_killed_server_and_leave_nothing(project):
    check = "test -e /app/done; echo $((! $?)) > /logs/verifier/reward.txt"
    project.write("tasks/many/task.toml", "")
    project.write("tasks/many/instruction.md", "Do it.")
    project.write("tasks/many/tests/test.sh", check)
    project.write(
        "tasks/many/environment/Dockerfile", f"FROM any\nWORKDIR /app\nLABEL test={project.folder.name}{os.getpid()}"
    )
    running = project.start_mesh(terminal_mesh([script("", "touch done")], network_tests=True))
    first = running.instance("sandbox")
    collector = project.start_collector("+input_jsonl_fpath=tasks", "+num_repeats=32", via=running)
    wait_for(lambda: len(in_docker(first["pid"])) >= 8, 200)
    assert all(name.startswith("tb__many__") for name in in_docker(first["pid"]))
    os.kill(first["pid"], signal.SIGKILL)
    collector.ends_with(0, seconds=280)
    project.assert_each_scored_once(1, 32)
    assert running.output.count("building tb__many") == 1
    wait_for(lambda: in_docker(first["pid"]) + in_docker(running.instance("sandbox")["pid"]) == [])
    subprocess.run("docker images -q tb__many | xargs docker rmi", shell=True, check=True)


def test_nothing_is_left_of_a_failed_a_cancelled_and_a_forgotten_session_or_of_a_killed_mesh(project):
    terminal_bench_task(project, "slow", PASSES)
    terminal_bench_task(project, "fails", PASSES)
    failing = script("fails", "true")
    failing["replies"][-1] = {"error": "upstream_rejected"}
    running = project.start_mesh(terminal_mesh([script("slow", "sleep 99"), failing], {"lease": 3}))
    server = running.instance("sandbox")
    Opened.create(server["url"], image="any")
    collector = project.start_collector("+input_jsonl_fpath=tasks", via=running)
    wait_for(lambda: project.lines_so_far("out_failures.jsonl") and "slow" in str(in_docker(server["pid"])))
    collector.process.kill()
    wait_for(lambda: in_docker(server["pid"]) == [])
    wait_for(lambda: request(f"{server['url']}/health").json["sandboxes"]["running"] == 0)

    Opened.create(server["url"], image="any", network=True)
    assert len(in_docker(server["pid"])) == 2
    running.process.kill()
    wait_for(lambda: in_docker(server["pid"]) == [])


def test_a_server_clears_what_a_dead_one_left_and_spares_a_live_ones(project):
    def create(name):
        command = ["docker", "create", "--label", f"{leftovers.OWNER}={name}", BASE]
        return subprocess.check_output(command, text=True).strip()

    process = psutil.Popen(["sleep", "99"])
    live, _ = create(leftovers.owner(os.getpid())), create(leftovers.owner(process.pid))
    process.kill()
    process.wait()
    project.start_mesh({"sandbox": sandbox_block()})
    assert (len(in_docker(os.getpid())), in_docker(process.pid)) == (1, [])
    subprocess.run(["docker", "rm", live], check=True)


def test_networks_outside_kills_and_compose_files_that_reach_for_the_host(project):
    require_compose_2()
    running = project.start_mesh({"sandbox": sandbox_block()})
    url, routes = running.url("sandbox"), "tail -n +2 /proc/net/route | wc -l"
    box = Opened.create(url, image="any")
    for enabled in (True, False, True):
        box.ask("network", enabled=enabled)
        assert box.run(routes)[0] == ("2\n" if enabled else "0\n")
    assert box.run("kill -9 1; kill 1; sleep 0.2; echo up") == ("up\n", 0)
    subprocess.run(["docker", "kill", in_docker(running.instance("sandbox")["pid"])[0]], check=True)
    assert box.ask("exec", command="true")["error"]["type"] == "state_lost"
    services = {"main": {"image": "any"}, "side": {"image": "any", "command": "sleep 99"}}
    pair = Opened.create(url, name="pair", compose={"services": services})
    subprocess.run("docker kill $(docker ps -q -f name=pair__side)", shell=True, check=True)
    assert wait_for(lambda: pair.ask("download", path="/etc/hosts").get("error"))["type"] == "state_lost"
    for more in ({"privileged": True}, {"network_mode": "host"}, {"volumes": [f"{project.folder}:/host"]}):
        reply = request(f"{url}/create", {"compose": {"services": {"main": {"image": "any", **more}}}})
        assert reply.json["error"]["type"] == "invalid_task"
