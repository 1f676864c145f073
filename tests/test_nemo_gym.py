"""The real NeMo Gym's servers in our mesh, and ours in its."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks import isolation
from benchmarks.products import PEER, install_peer
from tests.support.project import REPOSITORY, Command, Project, mesh, request, wait_for

PORTS = {"their_env": 18101, "their_agent": 18102, "model": 18103, "env": 18104}
ADD = {"tool_calls": [{"name": "increment_counter", "arguments": {"count": 2}}]}
TOOL = {"type": "function", "name": "increment_counter", "parameters": {"type": "object"}, "strict": False}
ROWS = [
    {"responses_create_params": {"input": "Add.", "tools": [TOOL]}, "initial_count": start, "expected_count": 7}
    for start in (3, 4, 3)
]


def block(key, kind, implementation, **fields):
    return {key: {kind: {implementation: {"entrypoint": "app.py", "host": "127.0.0.1", "port": PORTS[key], **fields}}}}


THEIR_CONFIG = {
    "dry_run": False,
    "head_server": {"host": "127.0.0.1", "port": 11000},
    **block("their_env", "resources_servers", "example_session_state_mgmt", domain="agent"),
    **block("env", "resources_servers", "example_session_state_mgmt", domain="agent"),
    **block("model", "responses_api_models", "openai_model"),
    **block(
        "their_agent",
        "responses_api_agents",
        "simple_agent",
        resources_server={"type": "resources_servers", "name": "env"},
        model_server={"type": "responses_api_models", "name": "model"},
    ),
}


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_each_works_with_the_others_counter(tmp_path):
    if obstacle := isolation.obstacle():
        pytest.skip(f"NeMo Gym may start Ray, so it runs in a network namespace: {obstacle}")
    install_peer(None)
    inside = [*isolation.unshare(), sys.executable, "-m", "tests.test_nemo_gym", tmp_path]
    subprocess.run(inside, cwd=REPOSITORY, env=os.environ | {isolation.OUTER_NETWORK: isolation.network()}, check=True)


def start_theirs(folder, key):
    [(kind, implementations)] = THEIR_CONFIG[key].items()
    env = PEER.environment() | {"NEMO_GYM_CONFIG_PATH": key, "NEMO_GYM_CONFIG_DICT": json.dumps(THEIR_CONFIG)}
    return Command([PEER.bin / "python", "-m", f"{kind}.{next(iter(implementations))}.app"], folder, env, folder / key)


def answers(key):
    try:
        return request(f"http://127.0.0.1:{PORTS[key]}/")
    except OSError:
        return False


def in_the_namespace(project):
    theirs = {key: start_theirs(project.folder, key) for key in ("their_env", "their_agent")}
    urls = {key: {"url": f"http://127.0.0.1:{port}"} for key, port in PORTS.items()}
    config = mesh(
        {"mock_model": {"replies": [ADD, ADD, "Done."], "port": PORTS["model"]}},
        {"example_counter": {"port": PORTS["env"]}},
        {"resources_server": "their_env"},
        their_env={"resources_servers": {"example_session_state_mgmt": urls["their_env"]}},
        their_agent={"responses_api_agents": {"simple_agent": urls["their_agent"]}},
    )
    ours = project.start_mesh(config)
    for key, server in theirs.items():
        wait_for(lambda key=key, server=server: answers(key) or server.process.poll() is not None, 300)
        assert server.process.poll() is None, server.output
    project.write("in.jsonl", ROWS)
    for agent, verifier_is_ours in (("agent", False), ("their_agent", True)):
        project.collect(f"+agent_name={agent}", "+overwrite=true", via=ours)
        assert [record["reward"] for record in project.records()] == [1, 0, 1]
        assert ("final_count" in project.records()[0]) == verifier_is_ours


if __name__ == "__main__":
    assert isolation.is_inside()
    isolation.bring_loopback_up()
    with Project(REPOSITORY / sys.argv[1]) as inner:
        in_the_namespace(inner)
