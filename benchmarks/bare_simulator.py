"""One of LIBERO's or ManiSkill's environments, without Rollmesh. It plays an episode for each line that it reads.

Usage: bare_simulator.py NAME IMAGE_SIZE STEPS
"""

import os
import sys
from collections.abc import Callable

import numpy

ACTION_STD = 0.3


def libero(size: int) -> tuple[Callable[[int], object], Callable[[numpy.ndarray], object]]:
    os.environ.setdefault("MUJOCO_GL", "osmesa")
    from libero.libero.benchmark import get_benchmark
    from libero.libero.envs import OffScreenRenderEnv

    suite = get_benchmark("libero_object")()
    states = suite.get_task_init_states(0)
    path = suite.get_task_bddl_file_path(0)
    env = OffScreenRenderEnv(bddl_file_name=path, camera_heights=size, camera_widths=size, hard_reset=False)

    def reset(seed: int) -> None:
        env.reset()
        env.set_init_state(states[seed % len(states)])

    return reset, env.step


def maniskill(size: int) -> tuple[Callable[[int], object], Callable[[numpy.ndarray], object]]:
    import gymnasium
    import mani_skill.envs  # noqa: F401

    options = {"control_mode": "pd_ee_delta_pose", "sensor_configs": {"height": size, "width": size}}
    env = gymnasium.make("PickCube-v1", obs_mode="rgb", render_backend="cpu", **options)
    return lambda seed: env.reset(seed=seed), env.step


def main() -> None:
    name, size, steps = sys.argv[1:]
    reset, step = {"libero": libero, "maniskill": maniskill}[name](int(size))
    dice = numpy.random.default_rng(0)
    for line in sys.stdin:
        reset(int(line))
        for _ in range(int(steps)):
            step(dice.normal(0, ACTION_STD, 7).astype(numpy.float32))
        print("played", flush=True)


if __name__ == "__main__":
    main()
