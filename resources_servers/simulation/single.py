"""One environment, and the rules by which it plays a chunk of actions."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from ng_core.jsontext import Json
from ng_core.protocol.arrays import Array, Arrays, Spaces


class Stepped(NamedTuple):
    """What a chunk of actions did. `success` is -1 where the environment does not say."""

    reward: float
    steps: int
    terminated: bool
    truncated: bool
    success: int


class SingleEnv(ABC):
    def __init__(self, max_steps: int, pays_success: bool, renders: bool) -> None:
        self.renders = renders
        # What the policy is told to do in this episode, if the environment says.
        self.instruction: str | None = None
        self._max_steps = max_steps
        self._pays_success = pays_success
        self._steps = 0
        self._success = -1

    def reset(self, seed: int | None, options: Json | None) -> None:
        """Without a seed, the start follows from the last one that was given."""
        self._begin(seed, options)
        self._steps = 0
        self._success = -1

    def play(self, chunk: Array, frames: list[Array] | None) -> Stepped:
        """Take the actions in turn, and drop those after the episode's end."""
        total = 0.0
        before = self._steps
        last = min(before + len(chunk), self._max_steps)
        for action in chunk:
            self._steps += 1
            reward, terminated, truncated, success = self._act(action, frames is not None or self._steps == last)
            total += reward
            if not math.isfinite(total):
                raise ValueError("a reward is not finite")
            self._success = max(self._success, success)
            if self._pays_success:
                total = float(self._success == 1)
                terminated = terminated or self._success == 1
            if frames is not None:
                frames.append(self.render())
            if terminated or (truncated := truncated or self._steps >= self._max_steps):
                if self._pays_success and self._success < 0:
                    raise ValueError("reward is 'success', but its info has neither 'success' nor 'is_success'")
                if terminated and not self._is_finite():  # Nobody observes this state, so nobody else would notice.
                    raise ValueError("an observation is not finite")
                break
        return Stepped(total, self._steps - before, bool(terminated), bool(truncated and not terminated), self._success)

    @abstractmethod
    def describe(self) -> Spaces: ...

    @abstractmethod
    def observe(self) -> Arrays:
        """Copies, because an environment may write its next observation over this one."""

    @abstractmethod
    def render(self) -> Array:
        """A frame for a video, [height, width, 3]."""

    @abstractmethod
    def close(self) -> None:
        """It never raises: the environment is being given up, perhaps because it is broken."""

    @abstractmethod
    def _begin(self, seed: int | None, options: Json | None) -> None: ...

    @abstractmethod
    def _act(self, action: Array, is_seen: bool) -> tuple[float, bool, bool, int]:
        """The reward, terminated, truncated and success. Unless `is_seen` or it truncates, no picture is asked for."""

    @abstractmethod
    def _is_finite(self) -> bool: ...
