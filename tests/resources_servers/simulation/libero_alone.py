"""Plays LIBERO as OpenVLA's and OpenPI's evaluations do, without Rollmesh, and saves what happened.

Usage: libero_alone.py SUITE TASK STATE MOST_STEPS FILE. It tries to carry the task's first object to its second.
"""

import os
import sys

import numpy

os.environ["MUJOCO_GL"] = "osmesa"

from libero.libero.benchmark import get_benchmark
from libero.libero.envs import OffScreenRenderEnv
from robosuite.utils.transform_utils import quat2axisangle

suite_name, task, state, most_steps, file = sys.argv[1:]
suite = get_benchmark(suite_name)()
env = OffScreenRenderEnv(bddl_file_name=suite.get_task_bddl_file_path(int(task)), camera_heights=64, camera_widths=64)
env.seed(int(state))
env.reset()
env.set_init_state(suite.get_task_init_states(int(task))[int(state)])
for _ in range(10):
    seen, *_ = env.step([0, 0, 0, 0, 0, 0, -1])

thing, place = (seen.get(f"{name}_pos", numpy.zeros(3)).copy() for name in env.obj_of_interest[:2])
up = numpy.array([0, 0, 1.0])
# Where the hand goes, whether it grips, and for how many steps.
plan = [(thing + 0.12 * up, -1, 25), (thing + 0.01 * up, -1, 18), (thing + 0.01 * up, 1, 8), (thing + 0.22 * up, 1, 18)]
plan += [(place + 0.25 * up, 1, 40), (place + 0.12 * up, 1, 12), (place + 0.12 * up, -1, 30)]
observations = [seen]
actions = []
successes = []
for goal, grip in [(goal, grip) for goal, grip, steps in plan for _ in range(steps)][: int(most_steps)]:
    actions.append(numpy.float32([*(15 * (goal - seen["robot0_eef_pos"])).clip(-1, 1), 0, 0, 0, grip]))
    seen, _, done, _ = env.step(actions[-1].tolist())
    observations.append(seen)
    successes.append(done)
    if done:
        break

states = [
    [*seen["robot0_eef_pos"], *quat2axisangle(seen["robot0_eef_quat"].copy()), *seen["robot0_gripper_qpos"]]
    for seen in observations
]
arrays = {
    "image.agentview": [numpy.rot90(seen["agentview_image"], 2) for seen in observations],
    "image.wrist": [numpy.rot90(seen["robot0_eye_in_hand_image"], 2) for seen in observations],
}
numpy.savez(file, state=numpy.float32(states), action=actions, success=successes, **arrays)
