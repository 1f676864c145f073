"""The server for BEHAVIOR, on a stand-in for OmniGibson, with a real agent and a real policy."""

import ast
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imageio_ffmpeg
import pytest

from ng_core.protocol.episode import Episode
from tests.support.project import REPOSITORY, request
from tests.support.robots import Session

pytestmark = pytest.mark.simulators
SERVER = REPOSITORY / "examples/behavior_server.py"
# It may name a Python 3.10 that has numpy, safetensors and torch.
PYTHON = os.environ.get("BEHAVIOR_PYTHON", sys.executable)
DRIVER = """
    import torch

    class Driver(torch.nn.Module):
        def __init__(self, spaces, chunk_size):
            super().__init__()
            self.log_std = torch.nn.Parameter(torch.full((chunk_size, 2), -9.0))

        def forward(self, images, state, instructions):
            told = torch.tensor([[5.0 * ("Drive" in text), -1.0 * ("Crash" in text)] for text in instructions])
            return {"mean": told[:, None].expand(-1, 2, -1), "log_std": self.log_std, "value": state[:, 2]}
"""
# The stand-in starts at place 0 with the first seed, and at -9 with the second.
NEAR = 0
FAR = 1


def start_server(project, *options):
    project.env["PYTHONPATH"] = str(Path(__file__).with_name("stand_in"))
    project.write("activity.yaml", '{"task": {"termination_config": {"max_steps": 5}}}')
    return project.start(PYTHON, SERVER, "activity.yaml", "--port=0", *options)


def url_of(server):
    return re.search(r"http://\S+", server.ready().stdout)[0]


@pytest.fixture(scope="module")
def running(module_project):
    url = url_of(start_server(module_project, "--instruction=Drive on."))
    module_project.write("driver.py", DRIVER)
    model = {"resources_server": "env", "network": "driver.py:Driver", "chunk_size": 2}
    agent = {"model_server": "model", "resources_server": "env", "rollout_steps": 4, "video_dir": "videos"}
    config = {
        "env": {"resources_servers": {"behavior": {"url": url}}},
        "model": {"responses_api_models": {"action_model": model}},
        "agent": {"responses_api_agents": {"embodied_agent": agent}},
    }
    return module_project.start_mesh(config)


def run(running, prompt, query="", **row):
    return request(f"{running.url('agent')}/run{query}", {"responses_create_params": {"input": prompt}} | row).json


def test_it_is_python_3_10_and_imports_nothing_of_ours():
    nodes = list(ast.walk(ast.parse(SERVER.read_text(), feature_version=(3, 10))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    packages = {module.partition(".")[0] for module in modules}
    assert packages - sys.stdlib_module_names == {"numpy", "omnigibson", "safetensors", "torch"}


def test_its_spaces(running):
    spaces = request(f"{running.url('env')}/spaces").json
    assert spaces["images"] == {"zed_link:Camera:0": [6, 8, 3], "overhead": [6, 8, 3]}
    assert list(spaces["state_parts"].items()) == [("joint_qpos", 2), ("robot_pos", 1)]


def test_rollouts_take_turns_and_are_scored_by_success(running):
    with ThreadPoolExecutor(2) as pool:
        near, far = pool.map(lambda seed: run(running, [], seed=seed), (NEAR, FAR))
    assert (near["reward"], near["metrics"]["episode_steps"], near["instruction"]) == (1, 3, "Drive on.")
    assert (far["reward"], far["termination"]) == (0, "max_steps")
    assert imageio_ffmpeg.count_frames_and_secs(near["video"])[0] == 4


def test_a_training_rollout_goes_on_after_a_truncation(running):
    [trajectory] = Episode.model_validate(run(running, [], "?episode=true", seed=FAR)["episode"]).trajectories
    arrays = trajectory.payload.read()
    assert arrays["state"][:3, 2].tolist() == [-9, -7, -5]
    assert (arrays["steps"].tolist(), arrays["final_value"][2]) == ([2, 2, 1, 2], -4)
    assert (arrays["image.overhead"][:, 0, 0, 0] == arrays["state"][:, 2] + 100).all()


def test_faults_and_bad_requests_are_no_reward(running):
    error = run(running, "Crash.", seed=NEAR)["error"]
    assert (error["type"], error["server"], "PhysX gave up" in error["message"]) == ("environment_error", "env", True)
    assert "num_envs must be 1" in run(running, [], num_envs=2)["error"]["message"]
    session = Session(running.url("env"))
    assert session.step([[[0.0, 0.0]]])["error"]["type"] == "state_lost"
    assert request(f"{running.url('env')}/spaces", headers={"origin": "http://elsewhere.test"}).status == 401


def test_off_loopback_it_needs_a_token(project):
    assert "set BEHAVIOR_TOKEN" in start_server(project, "--host=0.0.0.0").ends_with(2).output
    project.env["BEHAVIOR_TOKEN"] = "sesame"
    url = url_of(start_server(project))
    for token, status in [("guess", 401), ("sesame", 200)]:
        assert request(f"{url}/spaces", headers={"authorization": f"Bearer {token}"}).status == status
