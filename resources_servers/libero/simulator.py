"""One LIBERO environment, seen as the published vision-language-action checkpoints saw it."""

import contextlib
import functools
import math
import os
import random
from collections.abc import Callable
from typing import Any

import numpy

from ng_core.jsontext import Json
from ng_core.protocol.arrays import IMAGE, Array, Arrays, Spaces
from resources_servers.libero.config import STATES, SUITES, LiberoConfig, Start
from resources_servers.simulation.graphics import choose_mujoco_gl
from resources_servers.simulation.single import SingleEnv
from resources_servers.simulation.vector import Stock, Vector

_CAMERAS = {"agentview": "agentview_image", "wrist": "robot0_eye_in_hand_image"}
_STATE_PARTS = {"eef_pos": 3, "eef_axis_angle": 3, "gripper_qpos": 2}
# No motion, with the gripper open.
_IDLE = (0, 0, 0, 0, 0, 0, -1)
_PLACEMENT_TRIES = 100


def make_batch(config: LiberoConfig) -> Vector:
    choose_mujoco_gl(config.device)
    if "MUJOCO_GL" not in os.environ:
        raise ValueError("without a GPU that has EGL, it draws through OSMesa; install libosmesa6")
    return Vector(Stock(lambda _: LiberoEnv(config), always_renders=True))


class LiberoEnv(SingleEnv):
    """It loads a task's scene at the first reset that names it."""

    def __init__(self, config: LiberoConfig) -> None:
        super().__init__(max_steps=0, pays_success=True, renders=True)
        self._config = config
        self._env: Any = None
        self._task: tuple[str, int] | None = None
        self._draws = True
        self._dice = random.Random(0)

    def describe(self) -> Spaces:
        self._load(Start(suite=self._config.suite, task=self._config.task_numbers[0]))
        return Spaces(
            state_size=sum(_STATE_PARTS.values()),
            images=dict.fromkeys(_CAMERAS, (*self._config.image_size, 3)),
            action_size=len(_IDLE),
            choices=None,
            state_parts=_STATE_PARTS,
        )

    def observe(self) -> Arrays:
        return {"state": self._state()} | {IMAGE + camera: self._picture(camera) for camera in _CAMERAS}

    def render(self) -> Array:
        return self._picture("agentview")

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._env.close()
        self._env = None
        self._task = None

    def _begin(self, seed: int | None, options: Json | None) -> None:
        start = Start.model_validate(options)
        if self._task != (start.suite, start.task):
            self._load(start)
        if seed is None:
            seed = self._dice.getrandbits(32)
        else:
            self._dice.seed(seed)
        state = start.first_state + seed % (STATES - start.first_state)
        idle_steps = self._config.idle_steps
        self._draws = False
        self._reset_scene(state)
        self._draws = not idle_steps
        self._raw = self._env.set_init_state(self._states[state])
        for step in range(1, idle_steps + 1):
            self._draws = step == idle_steps
            self._raw, *_ = self._env.step(_IDLE)

    def _act(self, action: Array, is_seen: bool) -> tuple[float, bool, bool, int]:
        self._draws = is_seen
        self._raw, reward, succeeded, _ = self._env.step(numpy.array(action, numpy.float64))
        return float(reward), bool(succeeded), False, int(succeeded)

    def _is_finite(self) -> bool:
        return bool(numpy.isfinite(self._state()).all())

    def _load(self, start: Start) -> None:
        from libero.libero.benchmark import get_benchmark
        from libero.libero.envs import OffScreenRenderEnv

        self.close()
        suite = get_benchmark(start.suite)()
        self._states = suite.get_task_init_states(start.task)
        if len(self._states) < STATES:
            raise ValueError(f"task {start.task} of {start.suite} has {len(self._states)} states, not {STATES}")
        height, width = self._config.image_size
        self._env = OffScreenRenderEnv(
            bddl_file_name=suite.get_task_bddl_file_path(start.task),
            camera_heights=height,
            camera_widths=width,
            # A hard reset would compile the scene again, which takes seconds.
            hard_reset=False,
            ignore_done=True,
        )
        for name in _CAMERAS.values():
            observable = self._env.env._observables[name]
            observable.set_sensor(self._only_when_seen(observable._sensor))
        self.instruction = suite.get_task(start.task).language
        self._max_steps = self._config.max_episode_steps or SUITES[start.suite].max_episode_steps
        self._task = (start.suite, start.task)

    def _only_when_seen(self, sensor: Callable[[Json], Array]) -> Callable[[Json], Array]:
        """Drawing is most of a step. Switching a camera off would shift the moment at which it later draws."""
        blank = numpy.zeros((*self._config.image_size, 3), numpy.uint8)

        @functools.wraps(sensor)
        def draw(cache: Json) -> Array:
            return sensor(cache) if self._draws else blank

        return draw

    def _reset_scene(self, state: int) -> None:
        from robosuite.utils.errors import RandomizationError

        # A starting state leaves out where the furniture stands, which a reset draws at random.
        self._env.seed(state)
        # Only a hard reset would make the gripper forget its last command.
        gripper = self._env.robots[0].gripper
        gripper.current_action = numpy.zeros(gripper.dof)
        # LIBERO's own loop around this call swallows every error, and never ends.
        for _ in range(_PLACEMENT_TRIES):
            with contextlib.suppress(RandomizationError):
                self._env.env.reset()
                return
        raise ValueError("it finds no place for the scene's objects")

    def _state(self) -> Array:
        raw = self._raw
        parts = (raw["robot0_eef_pos"], _axis_angle(raw["robot0_eef_quat"]), raw["robot0_gripper_qpos"])
        return numpy.concatenate(parts, dtype=numpy.float32)

    def _picture(self, camera: str) -> Array:
        """It is turned by 180 degrees, as in the data that the checkpoints learnt from."""
        picture: Array = self._raw[_CAMERAS[camera]][::-1, ::-1].copy()
        return picture


def _axis_angle(quaternion: Array) -> Array:
    """From (x, y, z, w). The angle runs to 2π, because the checkpoints' data never folds it back at π."""
    cosine = min(max(float(quaternion[3]), -1.0), 1.0)
    sine = math.sqrt(1 - cosine**2)
    return quaternion[:3] * (2 * math.acos(cosine) / sine) if sine else numpy.zeros(3)
