"""The network behind `/act`, with the version of its weights."""

import secrets
from pathlib import Path

import numpy
import torch

from models_servers.acting import checked_observation, instruction_in, require_finite
from models_servers.tokens.engine import TakesWeights, Weights
from ng_core.modeling.action_policy import ActionPolicy, Blueprint
from ng_core.modeling.devices import choose_device
from ng_core.protocol.arrays import Arrays


class Sampler(TakesWeights):
    def __init__(self, blueprint: Blueprint, device: str, threads: int, folder: Path | None) -> None:
        torch.set_num_threads(threads)
        self.policy = ActionPolicy(blueprint, choose_device(device, "auto")[0], 0, folder)
        self._version = 0

    def act(self, arrays: Arrays, seed: int | None, greedy: bool) -> Arrays:
        if self.missing:
            raise self.missing.with_traceback(None)
        seen = checked_observation(arrays, self.policy.blueprint.spaces)
        observation = {name: torch.from_numpy(array).to(self.policy.device) for name, array in seen.items()}
        if greedy:
            seed = None
        elif seed is None:
            seed = secrets.randbits(63)
        outputs = self.policy.act(observation, [instruction_in(arrays)] * len(seen["state"]), seed)
        reply = {name: tensor.numpy(force=True) for name, tensor in outputs.items()}
        require_finite(reply, seen)
        return reply | {"version": numpy.array([self._version])}

    async def load(self, weights: Weights) -> None:
        self.policy.load(Path(weights.folder or ""))
        self._version = weights.version
        self.missing = None
