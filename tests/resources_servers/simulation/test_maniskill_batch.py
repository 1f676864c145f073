"""The logic of a batch on a GPU, with a stand-in that steps and resets as ManiSkill's `BaseEnv` does."""

import gymnasium
import numpy
import pytest
import torch

from resources_servers.maniskill import simulator
from resources_servers.maniskill.config import ManiSkillConfig
from resources_servers.simulation.batch import Reset


class Rails:
    """A cart starts at its seed, or later at -50. It succeeds at exactly 5, fails below -90, and is paid its move."""

    device = "cpu"
    single_action_space = gymnasium.spaces.Box(-100, 2, (1,))

    def __init__(self, size):
        self.unwrapped = self
        self.num_envs = size
        self.place = torch.zeros(size)
        self.pixels = torch.zeros(size, 2, 2, 3, dtype=torch.uint8)
        self.extra = {}

    def reset(self, seed=None, options=None):
        self.place[options.get("env_idx", slice(None))] = -50 if seed is None else torch.tensor(seed).float()
        return self._seen(), {}

    def step(self, action):
        assert action.shape == (self.num_envs, 1)
        self.place += action[:, 0]
        return self._seen(), action[:, 0], None, None, {"success": self.place == 5, "fail": self.place < -90}

    def get_language_instruction(self):
        return ["go back" if place > 50 else "go on" for place in self.place]

    def _seen(self):
        """As on a GPU, the same memory holds every observation."""
        self.pixels[:] = (self.place + 100)[:, None, None, None]
        cameras = {"eye": {"rgb": self.pixels, "segmentation": self.pixels}}
        matrices = {"eye": {"intrinsic_cv": torch.ones(self.num_envs, 3, 3)}}
        state = {"agent": {"qpos": self.place[:, None]}, "extra": {"is_home": self.place == 0, **self.extra}}
        return state | {"sensor_data": cameras, "sensor_param": matrices}


@pytest.fixture
def make(monkeypatch):
    monkeypatch.setattr(simulator, "make_env", lambda _, size: Rails(size))
    return lambda **fields: simulator.ManiSkillBatch(ManiSkillConfig(max_episode_steps=4, **fields))


def step(batch, *chunks):
    reply = batch.step(numpy.array(chunks, float)[..., None])
    if "state" in reply:
        assert (reply.pop("image.eye")[:, 0, 0, 0] == reply["state"][:, 0] + 100).all()
        reply["state"] = reply["state"][:, 0]
    return {name: array.tolist() for name, array in reply.items()}


def test_only_cameras_are_images_and_only_the_rest_is_state(make):
    spaces = make().describe()
    assert (spaces.images, spaces.state_parts) == ({"eye": (2, 2, 3)}, {"agent/qpos": 1, "extra/is_home": 1})


def test_an_episode_that_ends_within_a_chunk_drops_out(make):
    batch = make()
    assert batch.reset(Reset(seed=1, num_envs=4))["instruction"].tobytes() == b"go on"
    # The second passes the goal after its end, and the fourth's action is clipped.
    assert step(batch, [1, 1, 1], [-99, 2, 2], [1, 1, 1], [9, 0, 0]) == {
        "reward": [0, 0, 1, 0],
        "steps": [3, 1, 2, 3],
        "terminated": [False, True, True, False],
        "truncated": [False] * 4,
        "success": [0, 0, 1, 0],
        "state": [4, 6],
    }
    last = step(batch, [1, 1, 1], [1, 1, 1])
    assert (last["terminated"], last["truncated"], last["steps"]) == ([True, False], [False, True], [1, 1])
    assert (last["reward"], last["state"]) == ([1, 0], [7])


def test_only_those_that_end_begin_again_and_last_observations_keep_their_order(make):
    batch = make()
    batch.reset(Reset(seed=3, num_envs=3, autoreset=True))
    assert step(batch, [2], [2], [2])["state"] == [-50, 6, 7]
    # The first is truncated a step after the others.
    reply = step(batch, [1] * 5, [1] * 5, [2] * 5)
    assert (reply["steps"], reply["truncated"], reply["success"]) == ([4, 3, 3], [True] * 3, [0] * 3)
    assert reply["state"] == [-50, -50, -50, -46, 9, 13]


def test_its_own_rewards_go_on_after_a_success_and_only_the_first_is_filmed(make):
    batch = make(reward="environment")
    assert batch.reset(Reset(seed=4, num_envs=2, video=True))["frames"].shape == (1, 2, 2, 3)
    reply = step(batch, [1, -99, 1], [0, 2, 2])
    assert (reply["reward"], reply["success"], reply["terminated"]) == ([-98, 4], [1, 1], [True, False])
    assert [frame[0][0][0] for frame in reply["frames"]] == [105, 6]
    assert "frames" not in step(batch, [0])


def test_one_instruction_must_hold_for_the_whole_rollout(make):
    assert "instruction" not in make().reset(Reset(seed=50, num_envs=2))
    assert make(instruction="Roll.").reset(Reset(seed=50, num_envs=2))["instruction"].tobytes() == b"Roll."
    batch = make()
    batch.reset(Reset(seed=60, autoreset=True))
    with pytest.raises(ValueError, match="a later episode has another instruction"):
        step(batch, [0] * 4)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [(torch.zeros(1, 8, 8, 3), "'extra/odd' .* looks like pixels"), (torch.tensor([torch.nan]), "not finite")],
)
def test_what_is_no_state_is_refused(make, extra, cause):
    batch = make()
    batch.reset(Reset(seed=4))
    batch._env.extra = {"odd": extra}
    with pytest.raises(ValueError, match=cause):
        step(batch, [1])
