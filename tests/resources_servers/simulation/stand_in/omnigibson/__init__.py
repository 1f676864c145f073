"""A stand-in with the calls and replies of OmniGibson 3.7's `Environment`. A robot drives along a line to place 3."""

import json
import random
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch

from omnigibson.macros import gm


class Robot:
    name = "robot_qwerty"
    action_space = SimpleNamespace(low=numpy.float32([-1, -1]), high=numpy.float32([1, 1]))
    _proprio_obs = ("joint_qpos", "robot_pos")

    def _get_proprioception_dict(self):
        return {"robot_pos": torch.tensor([self.place]), "joint_qpos": torch.zeros(2), "joint_qvel": torch.ones(2)}


class Environment:
    def __init__(self, configs):
        path, overrides = configs
        assert gm.HEADLESS and not overrides["env"]["automatic_reset"]
        self._limit = json.loads(Path(path).read_text())["task"]["termination_config"]["max_steps"]
        self.robots = [Robot()]

    def reset(self):
        self.robots[0].place = float(random.choice([-9, 0]))
        self._steps = 0
        return self._observation(), {"obs_info": {}}

    def step(self, action):
        assert threading.current_thread() is threading.main_thread()
        if action[1] < -0.9:
            raise RuntimeError("PhysX gave up")
        self.robots[0].place += round(float(action[0]))
        self._steps += 1
        success = self.robots[0].place >= 3
        return self._observation(), 0.25, success, self._steps >= self._limit, {"done": {"success": success}}

    def _observation(self):
        [robot] = self.robots
        camera = {"rgb": torch.full((6, 8, 4), 100 + int(robot.place), dtype=torch.uint8), "depth": torch.ones(6, 8)}
        readings = robot._get_proprioception_dict()
        own = {
            f"{robot.name}:zed_link:Camera:0": camera,
            "proprio": torch.cat([readings[n] for n in robot._proprio_obs]),
        }
        return {robot.name: own, "task": {"low_dim": torch.ones(5)}, "external": {"overhead": camera}}
