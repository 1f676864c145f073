"""Single environments, stepped one after another. Gymnasium's own vectors can't stop one in the middle of a chunk."""

from collections.abc import Callable

import numpy

from ng_core.protocol.arrays import Array, Arrays, Spaces, text_as_array
from resources_servers.simulation.batch import Reset
from resources_servers.simulation.single import SingleEnv, Stepped


class Stock:
    """The environments that no rollout has. `make` is told whether one must render."""

    def __init__(self, make: Callable[[bool], SingleEnv], always_renders: bool) -> None:
        self._make = make
        self._always_renders = always_renders
        self.idle: list[SingleEnv] = []

    def take(self, video: bool) -> SingleEnv:
        renders = video or self._always_renders
        for index, env in enumerate(self.idle):
            if env.renders == renders:
                return self.idle.pop(index)
        return self._make(renders)

    def describe(self) -> Spaces:
        self.idle.append(env := self.take(video=False))
        return env.describe()

    def close(self) -> None:
        while self.idle:
            self.idle.pop().close()


class Vector:
    """A `Batch` whose environments come from a stock."""

    def __init__(self, stock: Stock) -> None:
        self._stock = stock
        self._envs: list[SingleEnv] = []
        self.running: list[SingleEnv] = []

    def describe(self) -> Spaces:
        return self._stock.describe()

    def reset(self, request: Reset) -> Arrays:
        self.give_back()
        for _ in range(request.num_envs):
            self.add(request)
        return self.first()

    def add(self, request: Reset) -> None:
        """Begin the episode of the request's next environment."""
        self._request = request
        index = len(self._envs)
        env = self._stock.take(video=request.video and index == 0)
        self._envs.append(env)
        self.running.append(env)
        env.reset(request.seed + index, request.options)

    def first(self) -> Arrays:
        frames = [self._envs[0].render()] if self._request.video else []
        arrays = _stacked([env.observe() for env in self.running], frames)
        instructions = {env.instruction for env in self.running}
        if len(instructions) == 1 and (instruction := instructions.pop()):
            arrays["instruction"] = text_as_array(instruction)
        return arrays

    def step(self, actions: Array) -> Arrays:
        results = []
        going_on = []
        seen = []
        last = []
        frames: list[Array] = []
        filmed = self._envs[0] if self._request.video else None
        for env, chunk in zip(self.running, actions.tolist(), strict=True):
            results.append(result := env.play(chunk, frames if env is filmed else None))
            if result.truncated:
                last.append(env.observe())
            if result.terminated or result.truncated:
                if not self._request.autoreset:
                    continue
                env.reset(None, self._request.options)
            going_on.append(env)
            seen.append(env.observe())
        self.running = going_on
        columns = dict(zip(Stepped._fields, map(numpy.array, zip(*results, strict=True)), strict=True))
        return columns | _stacked(seen + last, frames)

    def give_back(self) -> None:
        self._stock.idle += self._envs
        self._envs = []
        self.running = []

    def discard(self) -> None:
        self.running = []
        while self._envs:
            self._envs.pop().close()

    def close(self) -> None:
        self.give_back()
        self._stock.close()


def _stacked(seen: list[Arrays], frames: list[Array]) -> Arrays:
    arrays = {name: numpy.array([one[name] for one in seen]) for name in (seen[0] if seen else ())}
    if seen and not numpy.isfinite(arrays["state"]).all():
        raise ValueError("an observation is not finite")
    return arrays | ({"frames": numpy.array(frames)} if frames else {})
