"""A policy and an environment that cost next to nothing, so that a benchmark sees only what lies between them."""

import math
from typing import Any

import gymnasium
import numpy
import torch

from ng_core.protocol.arrays import Spaces


class Fidget(torch.nn.Module):
    """It acts at random, as `bare_simulator.py` does."""

    def __init__(self, spaces: Spaces, chunk_size: int, std: float = 1) -> None:
        super().__init__()
        self.log_std = torch.nn.Parameter(torch.full((chunk_size, spaces.action_size), math.log(std)))

    def forward(self, images: object, state: torch.Tensor, instructions: object) -> dict[str, torch.Tensor]:
        return {"mean": torch.zeros(len(state), *self.log_std.shape), "log_std": self.log_std}


class TwoCameras(gymnasium.Env):
    def __init__(self, size: int) -> None:
        camera = gymnasium.spaces.Box(0, 255, (size, size, 3), numpy.uint8)
        self.action_space = gymnasium.spaces.Box(-1, 1, (7,))
        self.observation_space = gymnasium.spaces.Dict(agentview=camera, wrist=camera, arm=self.action_space)
        self._seen = self.observation_space.sample()

    def reset(self, **_: Any) -> tuple[Any, ...]:
        return self._seen, {}

    def step(self, action: numpy.ndarray) -> tuple[Any, ...]:
        return self._seen, float(action[0]), False, False, {}
