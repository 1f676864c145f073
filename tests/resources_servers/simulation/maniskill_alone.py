"""Pushes ManiSkill's cube to its goal without Rollmesh, and saves what happened.

Usage: maniskill_alone.py OBS_MODE SEED FILE
"""

import sys

import gymnasium
import mani_skill.envs  # noqa: F401
import numpy
import torch
from mani_skill.utils.common import flatten_state_dict

obs_mode, seed, file = sys.argv[1:]
options = {"control_mode": "pd_ee_delta_pos", "render_backend": "cpu", "sensor_configs": {"height": 48, "width": 64}}
env = gymnasium.make("PushCube-v1", obs_mode=obs_mode, **options)
task = env.unwrapped
record = {"state": [], "action": [], "reward": [], "success": [], "image.base_camera": []}


def note(seen):
    if obs_mode == "rgb":
        record["image.base_camera"].append(seen["sensor_data"]["base_camera"]["rgb"][0].numpy().copy())
        seen = flatten_state_dict({"agent": seen["agent"], "extra": seen["extra"]}, use_torch=True)
    record["state"].append(seen[0].numpy().copy())


note(env.reset(seed=int(seed))[0])
behind = task.obj.pose.p[0] - torch.tensor([0.05, 0, 0])
for step in range(50):
    goal = behind if step < 12 else task.goal_region.pose.p[0] + torch.tensor([0, 0, 0.02])
    motion = (8 * (goal - task.agent.tcp.pose.p[0])).clip(-0.6, 0.6)
    record["action"].append(numpy.float32([*motion, -1]))
    seen, reward, terminated, _, info = env.step(record["action"][-1])
    note(seen)
    record["reward"].append(float(reward))
    record["success"].append(bool(info["success"]))
    if terminated:
        break
numpy.savez(file, **{name: rows for name, rows in record.items() if rows})
