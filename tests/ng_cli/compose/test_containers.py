"""Images from the Dockerfile, run by the files that ng_compose writes, and used from outside."""

import os
import re
import shutil
import sys
from pathlib import Path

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
    terminal_agent = {"simple_agent": {"model_server": "model", "resources_server": "terminal"}}
    config = mesh(
        {"mock_model": model | {"prices": {"input": 1, "output": 1}}},
        {"gated": {"entrypoint": str(elsewhere / "gated.py")}},
        {"datasets": datasets, "replicas": 2},
        sandbox=sandbox_block(),
        terminal={"resources_servers": {"terminal_bench": {"sandbox_server": "sandbox"}}},
        terminal_agent={"responses_api_agents": terminal_agent},
    )
    project.write("mesh.yaml", config)
    with Stack(project, image) as stack:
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
        output = str(project.folder / "run")
        for name in ("model", "trainer"):
            stack.changes[name] |= {
                "volumes": [f"{Path(torch.__file__).parents[1]}:/host_packages:ro"],
                "environment": {"PYTHONPATH": "/host_packages", "OMP_NUM_THREADS": "1"},
            }
        # An empty volume of its own hides the run's folder from the model server.
        stack.changes["model"]["volumes"].append({"type": "volume", "source": "results", "target": output})
        stack.compose("run", "--rm", "-T", "--entrypoint=cp", "head_server", "-r", "hub", "/models/")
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
    for name in stack.file["services"]:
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
    inside = "import importlib.util as i, os; print(os.getuid() > 0, i.find_spec('torch'), *os.listdir('/run/secrets'))"
    assert run("docker", "exec", found["model"]["Id"], "python3", "-c", inside).split() == ["True", "None", "env.yaml"]


def test_without_the_token_only_health_and_signed_urls_answer(stack):
    urls = {name: stack.inner_url(name) for name in stack.file["services"]}
    for name, url in urls.items():
        paths = request(f"{url}/openapi.json", headers=stack.bearer).json["paths"]
        routes = [(method.upper(), path) for path in paths for method in paths[path] if "{signature}" not in path]
        assert len(routes) > 3
        for method, path in [*routes, ("GET", "/docs"), ("GET", "/openapi.json")]:
            reply = request(url + re.sub(r"{\w+}", "health", path), b"{}" if method != "GET" else None, method=method)
            assert reply.status == (200 if path == "/health" else 401), (name, method, path)
    signed = request(f"{urls['model']}/rollouts/mine", {}, stack.bearer, method="PUT").json["path"]
    assert request(f"{urls['model']}{signed}/v1/responses", {"input": "Hello"}).status == 200


@pytest.mark.parametrize("service", ["model", "env", "agent", "head_server"])
def test_a_killed_container_loses_no_rollout(stack, service):
    project, gate = stack.project, f"{service} is back"
    project.prompts(12, gate=gate)
    for old in project.folder.glob("out*"):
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
    for name in ("greet", "idle"):
        harbor_task(project, name, "def test_it(): assert open('/app/greeting').read() == 'hello\\n'")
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
