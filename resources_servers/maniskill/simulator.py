"""A batch of ManiSkill's environments. They can only step all at once, so those that are done step on unheeded."""

import contextlib
from typing import Any

import gymnasium
import numpy
import torch

from ng_core.jsontext import Json
from ng_core.protocol.arrays import Array, Arrays, Spaces, text_as_array
from resources_servers.maniskill.config import ManiSkillConfig
from resources_servers.maniskill.observations import arrays_of, cameras_of, state_of, state_parts
from resources_servers.simulation.batch import Reset

# Our names for ManiSkill's modes, where its own would flatten the state and lose the names of its parts.
_OBS_MODES = {"state": "state_dict", "state+rgb": "state_dict+rgb"}
# numpy's RandomState takes no larger seed.
_SEEDS = 2**32


class ManiSkillBatch:
    def __init__(self, config: ManiSkillConfig) -> None:
        self._config = config
        self._env: Any = None

    def describe(self) -> Spaces:
        self.reset(Reset(seed=0))
        parts = {name: part.shape[1] for name, part in state_parts(self._raw)}
        return Spaces(
            state_size=sum(parts.values()),
            images={name: tuple(pixels.shape[1:]) for name, pixels in cameras_of(self._raw).items()},
            action_size=self._actions.shape[0],
            choices=None,
            state_parts=parts,
        )

    def reset(self, request: Reset) -> Arrays:
        size = request.num_envs
        if self._env is None or self._env.num_envs != size:
            self._make(size)
        self._request = request
        seeds = [(request.seed + index) % _SEEDS for index in range(size)]
        self._raw, _ = self._env.reset(seed=seeds, options=dict(request.options or {}))
        # The starts of later episodes are drawn from this generator.
        torch.manual_seed(seeds[0])
        # Each of these has an entry for every environment.
        self._is_running = numpy.ones(size, bool)
        self._steps = numpy.zeros(size, int)
        self._success = numpy.full(size, -1)
        self._instruction = self._common_instruction()
        arrays = self._observe(self._is_running)
        if request.video:
            arrays["frames"] = self._frame()[None]
        if self._instruction:
            arrays["instruction"] = text_as_array(self._instruction)
        return arrays

    def step(self, actions: Array) -> Arrays:
        running = self._is_running.copy()
        size = len(running)
        padded = numpy.zeros((size, *actions.shape[1:]), numpy.float32)
        padded[running] = actions.clip(self._actions.low, self._actions.high)
        outcome: Arrays = {"reward": numpy.zeros(size), "steps": numpy.zeros(size, int)}
        outcome |= {"terminated": numpy.zeros(size, bool), "truncated": numpy.zeros(size, bool)}
        last: list[Arrays] = []
        frames = []
        # The episodes that have not ended within this chunk.
        playing = running.copy()
        for action in padded.swapaxes(0, 1):
            reward, terminated = self._act(action, playing)
            truncated = playing & ~terminated & (self._steps >= self._max_steps)
            outcome["reward"] += reward
            outcome["steps"] += playing
            outcome["terminated"] |= terminated
            outcome["truncated"] |= truncated
            if truncated.any():
                last.append(self._observe(truncated) | {"env": numpy.flatnonzero(truncated)})
            if self._request.video and playing[0]:
                frames.append(self._frame())
            playing &= ~(terminated | truncated)
            if not playing.any():
                break
        reply = {name: column[running] for name, column in (outcome | {"success": self._success}).items()}
        if self._request.autoreset:
            self._begin_again(~playing)
        else:
            self._is_running = playing
        reply |= _followed_by(self._observe(self._is_running), last)
        return reply | ({"frames": numpy.array(frames)} if frames else {})

    def close(self) -> None:
        with contextlib.suppress(Exception):  # It is being given up, perhaps because it is broken.
            self._env.close()
        self._env = None

    def _make(self, size: int) -> None:
        self.close()
        wrapped = make_env(self._config, size)
        # The wrappers only count steps, and a partial reset needs a count for each environment here anyway.
        self._env = wrapped.unwrapped
        self._max_steps = self._config.max_episode_steps or own_limit(wrapped)
        if not self._max_steps:
            raise ValueError("it has no limit on an episode's steps; set max_episode_steps")
        self._actions = self._env.single_action_space
        if not isinstance(self._actions, gymnasium.spaces.Box):
            raise ValueError(f"its actions are {self._actions}, not one robot's Box")

    def _act(self, action: Array, playing: Array) -> tuple[Array, Array]:
        """Each environment's reward, and whether its episode has terminated. Both are 0 unless it is `playing`."""
        self._raw, paid, _, _, info = self._env.step(torch.from_numpy(action.copy()))
        self._steps += playing
        reward = numpy.where(playing, paid.numpy(force=True), 0)
        if not numpy.isfinite(reward).all():
            raise ValueError("a reward is not finite")
        if not state_of(self._raw).isfinite().all(dim=1).numpy(force=True)[playing].all():
            raise ValueError("an observation is not finite")
        terminated = _flags(info, "fail") if "fail" in info else numpy.zeros_like(playing)
        if "success" in info:
            self._success[playing] = numpy.maximum(self._success, _flags(info, "success"))[playing]
        if self._config.reward == "success":
            if "success" not in info:
                raise ValueError("reward is 'success', but the task reports none; set reward: environment")
            reward = playing & (self._success == 1)
            terminated = terminated | reward
        return reward, terminated & playing

    def _begin_again(self, ended: Array) -> None:
        if not ended.any():
            return
        options: Json = dict(self._request.options or {})
        if not ended.all():
            options["env_idx"] = torch.from_numpy(numpy.flatnonzero(ended)).to(self._env.device)
        self._raw, _ = self._env.reset(options=options)
        self._steps[ended] = 0
        self._success[ended] = -1
        if self._instruction and self._common_instruction() != self._instruction:
            raise ValueError("a later episode has another instruction; leave out rollout_steps, or set `instruction`")

    def _common_instruction(self) -> str | None:
        if self._config.instruction:
            return self._config.instruction
        # Only some tasks have this method.
        told = getattr(self._env, "get_language_instruction", lambda: None)()
        texts = {told} if isinstance(told, str) else set(told or ())
        return texts.pop() if len(texts) == 1 else None

    def _observe(self, chosen: Array) -> Arrays:
        arrays = arrays_of(self._raw, numpy.flatnonzero(chosen).tolist())
        if not numpy.isfinite(arrays["state"]).all():
            raise ValueError("an observation is not finite")
        return arrays

    def _frame(self) -> Array:
        """The first environment, through the policy's first camera if it has one."""
        cameras = list(cameras_of(self._raw).values())
        pixels = cameras[0] if cameras else self._env.render_rgb_array()
        if pixels is None:
            raise ValueError("it has no camera to film with")
        frame: Array = pixels[0].numpy(force=True).copy()
        return frame


def make_env(config: ManiSkillConfig, size: int) -> Any:
    import mani_skill.envs  # noqa: F401

    on_gpu = config.device == "cuda"
    options: Json = {"render_backend": "gpu" if on_gpu else "cpu"} | config.env_kwargs
    if config.image_size:
        height, width = config.image_size
        options["sensor_configs"] = {"height": height, "width": width} | options.get("sensor_configs", {})
    if config.control_mode:
        options["control_mode"] = config.control_mode
    options["obs_mode"] = _OBS_MODES.get(config.obs_mode, config.obs_mode)
    options["sim_backend"] = "physx_cuda" if on_gpu else "physx_cpu"
    return gymnasium.make(config.env_id, num_envs=size, **options)


def own_limit(env: Any) -> int | None:
    from mani_skill.utils.gym_utils import find_max_episode_steps_value

    limit: int | None = find_max_episode_steps_value(env)
    return limit


def _flags(info: Json, name: str) -> Array:
    flags: Array = info[name].numpy(force=True)
    if not numpy.isin(flags, (0, 1)).all():
        raise ValueError(f"its info's {name} is neither true nor false")
    return flags.astype(bool)


def _followed_by(going_on: Arrays, last: list[Arrays]) -> Arrays:
    """`last` is in the order of time, and the reply must have it in the order of the environments."""
    if not last:
        return going_on if len(going_on["state"]) else {}
    order = numpy.concatenate([part["env"] for part in last]).argsort()
    return {
        name: numpy.concatenate([array, numpy.concatenate([part[name] for part in last])[order]])
        for name, array in going_on.items()
    }
