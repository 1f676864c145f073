"""What a command can reach, and which of its endings are scored. A scripted harness runs in real sandboxes."""

import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.harnesses import HERE
from tests.support.project import Project, free_port, gauge, mesh, request, wait_for
from tests.support.sandboxes import BASE, require, require_compose_2, sandbox_block

TOKEN = "the-mesh-token-of-this-test"
MODEL = '''
    import asyncio, time
    from models_servers.server import ModelServer
    from ng_core.protocol.apis.bodies import chat_choice, completion
    from ng_core.protocol.error_types import ErrorType
    from ng_core.protocol.errors import MeshError
    from ng_core.protocol.responses import text_of

    class Obedient(ModelServer):
        """It does what the last message says, and then repeats that."""
        waiting = 0
        pause = (0, 0)

        def paused_seconds(self):
            start, seconds = self.pause
            return min(time.monotonic() - start, seconds)

        async def chat(self, request, caller):
            text = text_of(request["messages"][-1]["content"])
            verb, _, seconds = text.partition(" ")
            if verb == "overflow":
                raise MeshError(ErrorType.CONTEXT_LENGTH_EXCEEDED, "the context is full")
            if request.get("n") == 0:
                raise MeshError(ErrorType.INVALID_REQUEST, "n must be at least 1")
            if caller.stream:
                await caller.stream.advance(0, "text", verb)
            if verb == "pause":
                self.pause = (time.monotonic(), float(seconds))
            if verb in ("wait", "pause"):
                self.waiting += 1
                try:
                    await asyncio.sleep(float(seconds))
                finally:
                    self.waiting -= 1
            choice = chat_choice(0, str(self.waiting) if verb == "count" else text, calls=[], cut=False)
            return completion(caller.response_id, "obedient", [choice], read=1, written=1)
'''
COMMAND = "python3 $HARNESSES/scripted/scripted.py"
IS_DONE = "test -e done"
slow_in_docker = pytest.mark.parametrize(
    "running", ["bubblewrap", pytest.param("docker", marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture(scope="module")
def harness():
    """bubblewrap does not run as root, so it could not look into pytest's folders."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        shutil.copy(HERE / "scripted.py", folder)
        yield folder


def agent_block(**fields):
    references = {"model_server": "model", "resources_server": "env"}
    return {"responses_api_agents": {"command_agent": references | {"command": COMMAND} | fields}}


@pytest.fixture(scope="module", params=["bubblewrap", pytest.param("docker", marks=pytest.mark.docker)])
def running(request, tmp_path_factory, harness):
    require(request.param)
    with Project(tmp_path_factory.mktemp(request.param)) as project:
        project.env |= {"NG_MESH_TOKEN": TOKEN, "HOSTS_OWN": "a variable of the host"}
        project.write("model.py", MODEL)
        port = free_port()
        model = {"obedient": {"entrypoint": "model.py", "model_name": "obedient", "port": port}}
        config = mesh(model, {"terminal_bench": {"sandbox_server": "sandbox"}}, max_body_bytes=2**21)
        config["sandbox"] = sandbox_block(provider=request.param, harnesses={"scripted": harness})
        config["agent"] = agent_block(env={"MODEL_PORT": port, "ODD": "it's $(here)"})
        config["absent"] = agent_block(command="no-such-harness --yes")
        command = project.start_mesh(config)
        command.project = project
        yield command
        wait_for(lambda: gauge(command.url("sandbox"), "sandboxes_running") == 0)


def row_for(project, name, check=IS_DONE, toml="", more=""):
    files = {"task.toml": toml, "tests/test.sh": f"{check}; echo $((! $?)) > /logs/verifier/reward.txt"}
    for file, content in files.items():
        folder = project.write(f"tasks/{name}/{file}", content).parents[file.count("/")]
    return {"responses_create_params": {"input": f"Do {name}.{more}"}, "task_name": name, "task_path": str(folder)}


def play(running, name, agent="agent", **task):
    return request(f"{running.url(agent)}/run", row_for(running.project, name, **task), timeout=200).json


def test_a_command_gets_its_task_and_the_model_and_nothing_of_the_host(running):
    more = '\n\'; touch pasted; "$(touch pasted)" `touch pasted` \\ é\n'
    row = play(running, "solve", check=f"{IS_DONE} -a ! -e pasted -a ! -e /rollmesh", more=more)
    assert (row["reward"], row["termination"], row["exit_code"], row["withheld"]) == (1, "completed", 0, {}), row
    seen = json.loads(row["command_output"])
    assert seen["replies"] == ["to Anthropic", 300_000, "to OpenAI"]
    assert seen["instructions"] == [f"Do solve.{more}"] * 2
    assert seen["variables"]["ODD"] == "it's $(here)"
    assert not seen["can_change_itself"]
    assert [secret for secret in (TOKEN, "HOSTS_OWN", "/rollouts/") if secret in row["command_output"]] == []
    assert [item["content"][0]["text"][:9] for item in row["response"]["output"]] == ["to Anthro", "x" * 9, "to OpenAI"]


def test_the_rollouts_url_is_all_that_the_sandbox_reaches(running):
    row = play(running, "look_around", toml='[environment]\nnetwork_mode = "public"')
    assert row["reward"] == 0, row
    assert json.loads(row["command_output"]) == {
        "statuses": [200] + [404] * 7,
        "model_port": False,
        "interfaces": ["lo"],
    }


@slow_in_docker
def test_a_stream_arrives_as_it_is_written(running):
    assert float(play(running, "stream")["command_output"]) > 1


@slow_in_docker
def test_the_models_own_mistakes_are_scored(running):
    gave_up = play(running, "give_up")
    assert (gave_up["reward"], gave_up["exit_code"], gave_up["command_output"]) == (1, 1, "too many format errors\n")
    full = play(running, "fill_the_context")
    assert (full["reward"], full["exit_code"], full["termination"]) == (1, 1, "context_length")


@slow_in_docker
def test_a_model_that_kills_everything_is_scored(running):
    row = play(running, "wreck", check="false")
    assert (row.get("reward"), row.get("exit_code") != 0) == (0, True), row


@slow_in_docker
def test_a_sandbox_that_exceeds_its_limits_scores_0(running):
    row = play(running, "exceed_the_limits", toml="[environment]\nmemory_mb = 256\nstorage_mb = 10")
    assert (row.get("reward"), row.get("exit_code")) == (0, None), row
    assert "the sandbox was ended because" in row["command_output"]


@pytest.mark.slow
@pytest.mark.parametrize("running", ["docker"], indirect=True)
def test_a_task_with_a_service_and_a_user_of_its_own(running):
    require_compose_2()
    services = {"main": {"image": BASE, "depends_on": {"web": {"condition": "service_healthy"}}}}
    check = ["CMD", "python3", "-c", "import socket; socket.create_connection(('127.0.0.1', 8000))"]
    healthcheck = {"test": check, "interval": "1s", "retries": 60}
    services["web"] = {"image": BASE, "command": "python3 -m http.server", "healthcheck": healthcheck}
    running.project.write("tasks/ask_the_service/environment/docker-compose.yaml", {"services": services})
    row = play(running, "ask_the_service", check="test -e /tmp/done", toml='[agent]\nuser = "daemon"')
    assert (row.get("reward"), row.get("command_output")) == (1, "1\n"), row


@slow_in_docker
def test_at_the_time_limit_the_command_ends_and_its_services_are_tested(running):
    check = f"""{IS_DONE} && python3 -c 'import socket; socket.create_connection(("127.0.0.1", 8765))'"""
    row = play(running, "run_on", check=check, toml="[agent]\ntimeout_sec = 6")
    assert (row.get("reward"), row.get("termination"), row.get("exit_code")) == (1, "time_limit", None), row
    assert row["command_output"].startswith("still thinking")
    assert row["response"]["output"][0]["content"][0]["text"] == "wait 9"


@slow_in_docker
def test_a_pause_for_weights_takes_none_of_the_time(running):
    row = play(running, "wait_for_weights", toml="[agent]\ntimeout_sec = 5")
    assert (row.get("reward"), row.get("termination")) == (1, "completed"), row


@slow_in_docker
def test_what_is_not_the_models_doing_is_a_failure_with_its_cause(running):
    expected = {
        ("solve", "absent"): ("model_not_called", "status 127", "no-such-harness: command not found"),
        ("crash", "agent"): ("model_not_called", "status 1", "RuntimeError: no settings file"),
        ("be_refused", "agent"): ("invalid_request", "status 0", "carrying on"),
        ("hang_up", "agent"): ("call_abandoned", "calls in progress: 0"),
        ("leave_a_call", "agent"): ("call_abandoned", "status 0"),
        ("send_too_much", "agent"): ("too_large", "max_body_bytes"),
    }
    with ThreadPoolExecutor(2) as threads:
        replies = threads.map(lambda case: play(running, *case), expected)
    for reply, (kind, *parts) in zip(replies, expected.values(), strict=True):
        assert "reward" not in reply
        assert reply["error"]["type"] == kind, reply
        assert all(part in reply["error"]["message"] for part in parts), reply


@slow_in_docker
def test_a_prompt_that_is_no_text_is_refused(running):
    picture = {"role": "user", "content": [{"type": "input_image", "image_url": "data:image/png;base64,"}]}
    error = request(f"{running.url('agent')}/run", {"responses_create_params": {"input": [picture]}}).json["error"]
    assert (error["type"], "takes its task as text" in error["message"]) == ("invalid_task", True)


def test_a_config_that_cannot_work_stops_the_run(project):
    config = mesh() | {"agent": agent_block()}
    config["sandbox"] = sandbox_block(provider="bubblewrap", harnesses={"scripted": "not/there"})
    config["terminal"] = {"resources_servers": {"terminal_bench": {"sandbox_server": "sandbox"}}}
    config["unmounted"] = agent_block(resources_server="terminal")
    running = project.start_mesh(config)
    running.project = project
    for agent, cause in (("agent", "'env' has no sandbox to run a command in"), ("unmounted", "no folder not/there")):
        error = play(running, "solve", agent)["error"]
        assert (error["type"], cause in error["message"]) == ("bad_config", True), error


@pytest.mark.training
def test_on_a_dev_node_each_branch_is_a_sequence_and_no_token_counts_twice(project, guesser, harness):
    require("bubblewrap")
    with Project(project.folder / "node") as node:
        node.env["NG_MESH_TOKEN"] = TOKEN
        far = node.start_mesh({"sandbox": sandbox_block(provider="bubblewrap", harnesses={"scripted": harness})})
        model = {"transformers_model": {"model_name": str(guesser), "max_new_tokens": 3}}
        environment = {"terminal_bench": {"dev_node_url": far.url("sandbox"), "dev_node_token": TOKEN}}
        running = project.start_mesh(mesh(model, environment) | {"agent": agent_block()})
        row = request(f"{running.url('agent')}/run?episode=true", row_for(project, "branch"), timeout=200).json
    [trajectory] = row["episode"]["trajectories"]
    sequences = trajectory["payload"]["sequences"]
    assert trajectory["reward"] == 1
    assert len(sequences) == 4
    assert sorted(turn["exchange"] for sequence in sequences for turn in sequence["turns"]) == [0, 1, 2, 3, 4]
    assert sum(sum(sequence["loss_mask"]) for sequence in sequences) == row["response"]["usage"]["output_tokens"]
