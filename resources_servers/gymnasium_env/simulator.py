"""One Gymnasium environment, with its observations and actions as flat arrays."""

import contextlib
import math
import os
from functools import cache, partial
from typing import Any

import gymnasium
import numpy
from gymnasium import spaces
from PIL import Image

from ng_core.config.implementations import load_function
from ng_core.jsontext import Json
from ng_core.protocol.arrays import IMAGE, Array, Arrays, Spaces
from resources_servers.gymnasium_env.config import GymnasiumConfig
from resources_servers.gymnasium_env.observations import as_bytes, channels_last, parts_of, require_readable
from resources_servers.simulation.graphics import choose_mujoco_gl
from resources_servers.simulation.single import SingleEnv
from resources_servers.simulation.vector import Stock, Vector

# For an environment without a limit of its own, so that every episode ends.
_MAX_EPISODE_STEPS = 10_000
# A user's file runs once, not for each environment.
_maker = cache(load_function)

if "DISPLAY" not in os.environ:
    choose_mujoco_gl("auto")


def make_stock(config: GymnasiumConfig) -> Stock:
    return Stock(partial(Simulator, config), always_renders=bool(config.image_size))


def make_batch(config: GymnasiumConfig) -> Vector:
    return Vector(make_stock(config))


class Simulator(SingleEnv):
    def __init__(self, config: GymnasiumConfig, renders: bool) -> None:
        self._config = config
        self._env = env = _make(config, {"render_mode": "rgb_array"} if renders else {})
        limit = config.max_episode_steps or (env.spec and env.spec.max_episode_steps) or _MAX_EPISODE_STEPS
        super().__init__(limit, config.reward == "success", renders)
        parts = list(parts_of(whole := env.observation_space))
        self._cameras = [part for part in parts if part.is_camera]
        self._state = [part for part in parts if not (part.is_camera or config.hide_state)]
        require_readable([*self._cameras, *self._state], ["render"] if config.image_size else [])
        # The usual case, for which all of `observe` would take as long as a simple environment's step.
        is_vector = isinstance(whole, spaces.Box) and len(whole.shape) == 1
        self._is_plain = is_vector and not (config.hide_state or config.image_size)
        self._actions = actions = env.action_space
        if not isinstance(actions, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise ValueError(f"its actions are {actions}, not Box, Discrete, MultiDiscrete or MultiBinary")

    def describe(self) -> Spaces:
        self.reset(0, None)
        seen = self.observe()
        actions = self._actions
        size = math.prod(actions.shape)
        choices = None
        if isinstance(actions, spaces.MultiBinary):
            choices = [2] * size
        elif not isinstance(actions, spaces.Box):
            choices = numpy.ravel(actions.nvec if actions.shape else actions.n).tolist()
        images = {name.removeprefix(IMAGE): array.shape for name, array in seen.items() if name != "state"}
        # A space that holds no others has no keys to name it by.
        named = {part.name: spaces.flatdim(part.space) for part in self._state if part.keys}
        parts = named if sum(named.values()) == len(seen["state"]) else {}
        return Spaces(
            state_size=len(seen["state"]), images=images, action_size=size, choices=choices, state_parts=parts
        )

    def _begin(self, seed: int | None, options: Json | None) -> None:
        if seed is not None and self._config.is_metaworld:  # Its own reset ignores the seed.
            self._env.unwrapped.np_random = numpy.random.default_rng(seed)
        self._raw, _ = self._env.reset(seed=seed, options=options)

    def _act(self, action: Array, is_seen: bool) -> tuple[float, bool, bool, int]:
        self._raw, reward, terminated, truncated, info = self._env.step(self._native(action))
        reward = reward.item() if isinstance(reward, numpy.ndarray) else float(reward)
        return reward, terminated, truncated, self._success_in(info)

    def observe(self) -> Arrays:
        if self._is_plain:
            return {"state": numpy.array(self._raw, numpy.float32)}
        state = [
            numpy.ravel(part.of(self._raw))
            if isinstance(part.space, spaces.Box)
            else spaces.flatten(part.space, part.of(self._raw))
            for part in self._state
        ]
        seen = {"state": numpy.concatenate(state or [[]], dtype=numpy.float32)}
        for camera in self._cameras:
            seen[IMAGE + camera.name] = channels_last(camera.of(self._raw))
        if size := self._config.image_size:
            seen[IMAGE + "render"] = numpy.array(
                Image.fromarray(self.render()).resize(size[::-1], Image.Resampling.BOX)
            )
        return seen

    def render(self) -> Array:
        # Gymnasium would draw into whichever MuJoCo environment's context was made last.
        if viewer := getattr(getattr(self._env.unwrapped, "mujoco_renderer", None), "viewer", None):
            viewer.make_context_current()
        if (frame := self._env.render()) is None:
            raise ValueError("it renders no frames")
        if (frame := as_bytes(frame).copy()).shape[2:] != (3,):
            raise ValueError(f"it renders frames of the shape {list(frame.shape)}, not [height, width, 3]")
        return frame

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._env.close()

    def _success_in(self, info: Json) -> int:
        """A share of the way, or a text such as "False", is no success. -1 stands for unknown."""
        success = info.get("success")
        if success is None:
            success = info.get("is_success")
        if success is None:
            return -1
        if success != success:
            raise ValueError("its info's success is NaN")
        if success in (0, 1):
            return int(bool(success))
        if self._config.reward == "success":
            raise ValueError(f"its info's success is {success!r}, which is neither true nor false")
        return -1

    def _is_finite(self) -> bool:
        boxes = (part for part in self._state if isinstance(part.space, spaces.Box))
        return all(numpy.isfinite(part.of(self._raw)).all() for part in boxes)

    def _native(self, action: Array) -> Any:
        space = self._actions
        if isinstance(space, spaces.Discrete):
            return int(action[0]) + int(space.start)
        if isinstance(space, spaces.Box):
            if not numpy.issubdtype(space.dtype, numpy.floating):
                action = numpy.rint(action)
            return numpy.reshape(action, space.shape).clip(space.low, space.high).astype(space.dtype)
        return (numpy.reshape(action, space.shape) + getattr(space, "start", 0)).astype(space.dtype)


def _make(config: GymnasiumConfig, rendering: Json) -> Any:
    options = config.env_kwargs | rendering
    if ".py:" in config.env_id:
        return _maker(config.env_id)(**options)
    options = {"max_episode_steps": config.max_episode_steps, "disable_env_checker": True} | options
    if not config.is_metaworld:
        return gymnasium.make(config.env_id, **options)
    import metaworld  # noqa: F401

    if not config.env_id.endswith("/MT1"):
        return gymnasium.make(config.env_id, **options)
    # MT1 picks among 50 goals, which take seconds to draw. Here each reset draws its own from the task's whole range.
    env = gymnasium.make(config.env_id, **options | {"num_goals": 1})
    env.reset()
    env.get_wrapper_attr("toggle_sample_tasks_on_reset")(False)
    env.unwrapped._freeze_rand_vec = False
    env.unwrapped.seeded_rand_vec = True
    return env
