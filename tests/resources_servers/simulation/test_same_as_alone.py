"""Fixed actions give the same observations and success through our servers as in the real simulators alone."""

import subprocess
import sys
from pathlib import Path

import numpy
import pytest

from ng_core.protocol.arrays import observation_in
from tests.support.project import request
from tests.support.robots import Session
from tests.support.simulators import use_simulator

pytestmark = pytest.mark.simulators
PUSH = {"env_id": "PushCube-v1", "control_mode": "pd_ee_delta_pos"}


def alone(project, name, *arguments):
    file = project.folder / "alone.npz"
    script = Path(__file__).with_name(f"{name}_alone.py")
    subprocess.run([sys.executable, script, *map(str, arguments), file], env=project.env, check=True)
    return dict(numpy.load(file))


def serve(project, name, fields):
    return project.start_mesh({"env": {"resources_servers": {name: fields}}}).url("env")


def assert_sees(reply, expected, step, row=0):
    assert observation_in(reply).keys() == observation_in(expected).keys()
    for name, array in observation_in(reply).items():
        assert array.dtype == expected[name].dtype
        numpy.testing.assert_array_equal(array[row], expected[name][step], f"{name} after {step} steps")


def replay(session, expected, chunk_size):
    """Play the actions in one environment, and return each chunk's reward."""
    actions = expected["action"]
    rewards = []
    for first in range(0, len(actions), chunk_size):
        reply = session.step(actions[None, first : first + chunk_size])
        taken = first + int(reply["steps"][0])
        assert taken == min(first + chunk_size, len(actions))
        assert reply["success"][0] == expected["success"][taken - 1]
        if not reply["terminated"][0]:
            assert_sees(reply, expected, taken)
        rewards.append(float(reply["reward"][0]))
    return rewards


@pytest.mark.parametrize("most_steps", [7, pytest.param(200, marks=pytest.mark.slow)])
def test_libero(project, most_steps):
    fields = use_simulator(project, "libero")
    expected = alone(project, "libero", "libero_object", 0, 3, most_steps)
    url = serve(project, "libero", fields)
    spaces = request(f"{url}/spaces").json
    assert spaces["images"] == {"agentview": [64, 64, 3], "wrist": [64, 64, 3]}
    assert list(spaces["state_parts"].items()) == [("eef_pos", 3), ("eef_axis_angle", 3), ("gripper_qpos", 2)]
    session = Session(url)
    # An earlier episode, which closes the gripper, must leave nothing behind.
    session.reset(seed=0)
    session.step(numpy.ones((1, 3, 7)))
    first = session.reset(seed=53)
    assert first["instruction"].tobytes() == b"pick up the alphabet soup and place it in the basket"
    assert_sees(first, expected, 0)
    *earlier, last = replay(session, expected, chunk_size=3)
    assert (sum(earlier), last) == (0, most_steps == 200)
    refusal = session.reset(seed=0, options={"task": 10})
    assert "has the tasks 0 to 9" in refusal["error"]["message"]


@pytest.mark.slow
def test_libero_beside_another_environment_and_after_another_scene(project):
    fields = use_simulator(project, "libero")
    expected = alone(project, "libero", "libero_spatial", 2, 1, 4)
    session = Session(serve(project, "libero", fields))
    assert_sees(session.reset(seed=0, num_envs=2, options={"suite": "libero_spatial", "task": 2}), expected, 0, row=1)
    assert_sees(session.step([expected["action"][::-1], expected["action"]]), expected, 4, row=1)


@pytest.mark.slow
def test_maniskill_with_a_camera(project):
    use_simulator(project, "maniskill")
    expected = alone(project, "maniskill", "rgb", 5)
    url = serve(project, "maniskill", PUSH | {"image_size": [48, 64]})
    spaces = request(f"{url}/spaces").json
    assert spaces["images"] == {"base_camera": [48, 64, 3]}
    assert spaces["state_parts"] == {"agent/qpos": 9, "agent/qvel": 9, "extra/tcp_pose": 7}
    session = Session(url)
    assert_sees(first := session.reset(seed=5), expected, 0)
    assert "instruction" not in first
    *earlier, last = replay(session, expected, chunk_size=4)
    assert (sum(earlier), last) == (0, 1)


@pytest.mark.slow
def test_maniskill_with_states_and_its_own_rewards(project):
    use_simulator(project, "maniskill")
    expected = alone(project, "maniskill", "state", 5)
    session = Session(serve(project, "maniskill", PUSH | {"obs_mode": "state", "reward": "environment"}))
    assert_sees(session.reset(seed=4, num_envs=2), expected, 0, row=1)
    first = session.reset(seed=5, video=True)
    assert first["frames"].shape == (1, 512, 512, 3)
    session.reset(seed=5)
    assert replay(session, expected, chunk_size=1) == expected["reward"].tolist()
    assert expected["success"][-1]
