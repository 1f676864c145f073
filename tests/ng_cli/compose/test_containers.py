"""Images from the Dockerfile, run by the files that ng_compose writes, and used from outside."""

import ipaddress
import os
import re
import shutil
import socket
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.containers import Stack, eventually, run, slim_image
from tests.support.project import CALL_WEATHER, mesh, request, wait_for
from tests.support.sandboxes import BASE, harbor_task, sandbox_block, script
from tests.support.training import step_rows, write_task

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1200)]
# Rollouts from the fifth on stay in their tool call until the test lets them go.
GATED = """
    import asyncio, os
    from pydantic import BaseModel
    from ng_core import Environment, tool
    from neighbour import REWARD

    class Task(BaseModel):
        n: int = 0
        gate: str = "."

    class Gated(Environment[Task]):
        called = False

        @tool
        async def get_weather(self, city: str):
            while self.task.n >= 4 and not os.path.exists(self.task.gate):
                await asyncio.sleep(0.05)
            self.called = True
            return "cold"

        def verify(self, response): return REWARD * self.called
"""
PATIENT = ("+unreachable_timeout=300", "+overwrite=true")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    with slim_image(tmp_path_factory.mktemp("image")) as name:
        yield name


@pytest.fixture(scope="module")
def stack(module_project, image, tmp_path_factory):
    project, elsewhere = module_project, tmp_path_factory.mktemp("elsewhere") / "my $code"
    project.write(elsewhere / "gated.py", GATED)
    project.write(elsewhere / "neighbour.py", "REWARD = 1")
    project.write("env.yaml", {"last_word": "From env.yaml."})
    model = {"replies": [CALL_WEATHER, "${last_word}"], "scripts": [script("Do greet", "echo hello > /app/greeting")]}
    datasets = [{"jsonl_fpath": "resources_servers/example_simple_weather/data/example.jsonl"}]
    for name in ("greet", "idle"):
        harbor_task(project, name, "def test_it(): assert open('/app/greeting').read() == 'hello\\n'")
    tasks = [{"jsonl_fpath": "tasks"}]
    terminal_agent = {"simple_agent": {"model_server": "model", "resources_server": "terminal", "datasets": tasks}}
    config = mesh(
        {"mock_model": model | {"prices": {"input": 1, "output": 1}}},
        {"gated": {"entrypoint": str(elsewhere / "gated.py")}},
        {"datasets": datasets, "replicas": 2},
        sandbox=sandbox_block(),
        terminal={"resources_servers": {"terminal_bench": {"sandbox_server": "sandbox"}}},
        terminal_agent={"responses_api_agents": terminal_agent},
    )
    project.write("mesh.yaml", config)
    (project.folder / "gates").mkdir()
    with Stack(project, image) as stack:
        stack.env["OPENAI_API_KEY"] = "sk-for-no-server-here"
        # No field names this folder, so it is mounted as the docs say.
        stack.changes["env"]["volumes"] = ["./gates:/gates:ro"]
        stack.compose("up", "--detach")
        stack.until_ready()
        yield stack


# First, so that the other stack does not run beside it.
def test_training_offline_across_containers_that_share_no_disk(project, image, guesser):
    """torch is this machine's, mounted into the slim image: the full one would take gigabytes."""
    import torch

    inside = run("docker", "run", "--rm", image, "python3", "-c", "import sys; print(sys.implementation.cache_tag)")
    if inside.strip() != sys.implementation.cache_tag:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the base image's Python, {inside}")
    write_task(project, "tiny/guesser", max_steps=3, save_every=1)
    cached = project.folder / "hub/models--tiny--guesser"
    shutil.copytree(guesser, cached / "snapshots" / ("0" * 40))
    (cached / "snapshots" / ("0" * 40)).chmod(0o755)
    for file in cached.rglob("*.*"):
        file.chmod(0o644)
    project.write(cached / "refs/main", "0" * 40)
    with Stack(project, image) as stack:
        stack.env |= {"HF_HUB_OFFLINE": "1"}
        for name in ("model", "trainer"):
            stack.changes[name] |= {
                "volumes": [f"{Path(torch.__file__).parents[1]}:/host_packages:ro"],
                "environment": {"PYTHONPATH": "/host_packages", "OMP_NUM_THREADS": "1"},
            }
        hub = f"--volume={project.folder / 'hub'}:/hub:ro"
        stack.compose("run", "--rm", "-T", "--no-deps", hub, "--entrypoint=cp", "model", "-r", "/hub", "/models/")
        shutil.rmtree(project.folder / "hub")

        stack.compose("up", "--detach", "trainer")
        eventually(lambda: "Waiting for" in stack.log("trainer"))
        stack.compose("up", "--detach")
        eventually(lambda: stack.inspect("trainer")["State"]["Status"] == "exited")

        trainer = stack.inspect("trainer")
        assert (trainer["State"]["ExitCode"], trainer["RestartCount"]) == (0, 0)
        assert "weights go to it over HTTP" in stack.log("trainer")
        assert [(row["step"], row["failed"]) for row in step_rows(project)] == [(1, 0), (2, 0), (3, 0)]
        assert max(row["logprob_abs_diff"] for row in step_rows(project)) < 1e-3
        assert (project.folder / "run/final/model.safetensors").exists()
        stack.until_ready()
        assert stack.inspect("trainer")["State"]["Status"] == "exited"


def test_an_engine_answers_its_model_server_and_nobody_else(project, image):
    """Python's file server stands in for the engine, on the address that the engine is told to listen on."""
    project.write("mesh.yaml", mesh({"vllm_model": {"model_name": "m", "launch": True}}, compose={"gpus": False}))
    with Stack(project, image) as stack:
        command = stack.file["services"]["model_engine_0"]["entrypoint"]
        host = command[command.index("--host") + 1]
        stack.changes["model_engine_0"]["entrypoint"] = ["python3", "-m", "http.server", "--bind", host, "30000"]
        stack.compose("up", "--detach", "model_engine_0")

        def call_from(service):
            call = "import socket; socket.create_connection(('model_engine_0', 30000), 10); print('connected')"
            entrypoint = ("--entrypoint=sh", service, "-c", f'python3 -c "{call}" 2>&1; true')
            return stack.compose("run", "--rm", "-T", "--no-deps", *entrypoint)

        eventually(lambda: call_from("model").strip() == "connected")
        assert "gaierror" in call_from("agent")
        networks = stack.inspect("model_engine_0")["NetworkSettings"]["Networks"]
        inner, way_out = (networks[f"{stack.name}_model_{name}"] for name in ("engines", "downloads"))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((way_out["IPAddress"], 30000), 10)
        subnet = ipaddress.ip_network((inner["IPAddress"], inner["IPPrefixLen"]), strict=False)
        ours = [a.address for each in psutil.net_if_addrs().values() for a in each if a.family == socket.AF_INET]
        assert not any(ipaddress.ip_address(address) in subnet for address in ours)


def test_a_collection_from_outside(stack):
    project, head = stack.project, f"+head_server.url={stack.head}"
    project.run("ng_collect_rollouts", head, "+agent_name=agent", "+output_jsonl_fpath=out.jsonl", *PATIENT)
    project.assert_each_scored_once(5)
    assert project.records()[0]["response"]["output"][-1]["content"][0]["text"] == "From env.yaml."


def test_servers_that_are_not_published_are_watched_through_the_head(stack):
    def shows_all():
        status = stack.project.start("ng_status", f"+head_server.url={stack.head}")
        return status.process.wait() == 0 and "sandbox: 0 running" in status.stdout

    eventually(shows_all)
    assert "ng_traces_open" in request(f"{stack.head}/servers/model/metrics", headers=stack.bearer).text
    assert request(f"{stack.head}/servers/model/usage?run=none", headers=stack.bearer).json["usage"]["calls"] == 0
    for path in ("nobody/health", "model/v1/models"):
        assert request(f"{stack.head}/servers/{path}", headers=stack.bearer).status == 404


def test_what_each_container_is_given(stack):
    for name in stack.servers:
        eventually(lambda name=name: stack.inspect(name)["State"]["Health"]["Status"] == "healthy")
    found = {name: stack.inspect(name) for name in stack.file["services"]}
    published = {
        name: {binding["HostIp"] for bindings in ports.values() for binding in bindings}
        for name, container in found.items()
        if (ports := container["HostConfig"]["PortBindings"])
    }
    assert published == {name: {"127.0.0.1"} for name in ("head_server", "agent", "terminal_agent")}
    assert [name for name, container in found.items() if "docker.sock" in str(container["Mounts"])] == ["sandbox"]
    assert stack.project.env["NG_MESH_TOKEN"] not in str(found) + stack.compose("logs")
    inside = "import importlib.util as i, os; print(os.getuid() > 0, i.find_spec('torch'))"
    assert run("docker", "exec", found["model"]["Id"], "python3", "-c", inside).split() == ["True", "None"]


def test_only_the_configs_service_sees_the_secrets_and_no_server_anothers_files(stack):
    def seen_by(name):
        container = stack.inspect(name)
        search = "find /run /tmp -name env.yaml -o -name gated.py -o -name task.toml -o -name task.yaml; true"
        paths = run("docker", "exec", container["Id"], "sh", "-c", search).splitlines()
        return {Path(path).stem for path in paths} | ({"key"} if "sk-for-no-server" in str(container) else set())

    seen = {name: found for name in stack.file["services"] if (found := seen_by(name))}
    assert seen == {"mesh_config": {"env", "gated", "task", "key"}, "env": {"gated"}, "terminal": {"task"}}


def test_a_restarted_server_gets_the_config_and_the_fingerprint_of_that_moment(stack):
    def fingerprint():
        listed = request(f"{stack.head}/server_instances", headers=stack.bearer).json
        return next(instance["fingerprint"] for instance in listed if instance["process_name"] == "model")

    stack.project.write("env.yaml", {"last_word": "Changed."})
    stack.compose("restart", "--timeout=1", "model")
    eventually(lambda: "Changed." in str(fingerprint()))
    stack.until_ready()


def test_without_the_token_only_health_and_signed_urls_answer(stack):
    urls = {name: stack.inner_url(name) for name in stack.servers}
    for name, url in urls.items():
        paths = request(f"{url}/openapi.json", headers=stack.bearer).json["paths"]
        routes = [(method.upper(), path) for path in paths for method in paths[path] if "{signature}" not in path]
        assert len(routes) > 3
        for method, path in [*routes, ("GET", "/docs"), ("GET", "/openapi.json")]:
            reply = request(url + re.sub(r"{\w+}", "health", path), b"{}" if method != "GET" else None, method=method)
            assert reply.status == (200 if path == "/health" else 401), (name, method, path)
    signed = request(f"{urls['model']}/rollouts/mine", {}, stack.bearer, method="PUT").json["path"]
    assert request(f"{urls['model']}{signed}/v1/responses", {"input": "Hello"}).status == 200


@pytest.mark.parametrize("service", ["model", "env", "agent", "head_server", "mesh_config"])
def test_a_killed_container_loses_no_rollout(stack, service):
    project, gate = stack.project, f"gates/{service} is back"
    project.prompts(12, gate=f"/{gate}")
    for old in project.folder.glob("out*.json*"):
        old.unlink()
    collector = project.start_collector("+agent_name=agent", *PATIENT, via=stack)
    wait_for(lambda: project.lines_so_far() == 4, 300)
    stack.crash(service)
    project.write(gate, "")
    collector.ends_with(0, 600)
    project.assert_each_scored_once(12)
    stack.until_ready()


def test_a_terminal_task_through_the_sandbox_service(stack):
    project = stack.project
    arguments = ("+agent_name=terminal_agent", "+input_jsonl_fpath=tasks", *PATIENT)
    project.start_collector(*arguments, via=stack).ends_with(0, 600)
    assert [(row["task_name"], row["reward"]) for row in project.records()] == [("greet", 1), ("idle", 0)]


def test_a_killed_sandbox_service_removes_what_it_had_made(stack):
    spec = {"name": stack.name, "image": BASE}
    assert request(f"{stack.inner_url('sandbox')}/create", spec, stack.bearer, timeout=300).status == 200
    listing = ("docker", "ps", "--all", "--quiet", f"--filter=name={stack.name}__")
    assert run(*listing)
    stack.crash("sandbox")
    eventually(lambda: not run(*listing))
    stack.until_ready()
