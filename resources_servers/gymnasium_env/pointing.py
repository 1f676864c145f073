"""A task that two cores can teach a vision-language-action model: go to the block that the instruction names."""

from collections.abc import Iterator
from typing import Any, ClassVar

import gymnasium
import numpy
from gymnasium import spaces

from ng_core.jsontext import Json
from ng_core.protocol.arrays import Array

COLOURS = ("red", "blue")
_SIDE = 32
_SPEED = 0.25
_REACH = 0.25
_STEPS = 8
_APART = 0.7


class Pointing(gymnasium.Env):  # type: ignore[misc]
    """Only the picture shows where the blocks are, and only the instruction says which to go to.

    The state is the place of the hand. To touch the other block ends the episode.
    """

    metadata: ClassVar[Json] = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode: str | None = None, blank: bool = False) -> None:
        """With `blank`, the camera shows nothing."""
        self.render_mode = render_mode
        self._blank = blank
        picture = spaces.Box(0, 255, (_SIDE, _SIDE, 3), numpy.uint8)
        self.observation_space = spaces.Dict(camera=picture, hand=spaces.Box(-1, 1, (2,)))
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Json | None = None) -> tuple[Json, Json]:
        super().reset(seed=seed)
        self._wanted = COLOURS.index((options or {}).get("colour", COLOURS[0]))
        places = numpy.zeros((3, 2))
        while numpy.linalg.norm(places - numpy.roll(places, 1, 0), axis=1).min() < _APART:
            places = self.np_random.uniform(-0.8, 0.8, (3, 2))
        self._hand = places[0]
        self._blocks = places[1:]
        self._steps = 0
        return self._observation(), {}

    def step(self, action: Array) -> tuple[Json, float, bool, bool, Json]:
        self._hand = (self._hand + _SPEED * action).clip(-1, 1)
        self._steps += 1
        is_touched = numpy.linalg.norm(self._blocks - self._hand, axis=1) < _REACH
        success = bool(is_touched[self._wanted])
        return self._observation(), float(success), bool(is_touched.any()), self._steps >= _STEPS, {"success": success}

    def render(self) -> Array:
        pixels = numpy.linspace(-1, 1, _SIDE)
        # [thing, axis, pixel], for the red block, the hand and the blue block.
        offsets = numpy.insert(self._blocks, 1, self._hand, axis=0)[:, :, None] - pixels
        spots = numpy.exp(-((offsets / numpy.array([0.25, 0.1, 0.25])[:, None, None]) ** 2))
        return (255 * numpy.einsum("cy,cx->yxc", spots[:, 1], spots[:, 0])).astype(numpy.uint8)  # type: ignore[no-any-return]

    def direction(self) -> Array:
        """Return the best action."""
        way = self._blocks[self._wanted] - self._hand
        return way / numpy.linalg.norm(way)  # type: ignore[no-any-return]

    def _observation(self) -> Json:
        return {"camera": self.render() * (not self._blank), "hand": self._hand.astype(numpy.float32)}


def demonstrations(episodes: int = 4000, drift: float = 0.9, tremor: float = 0.1) -> Iterator[dict[str, Any]]:
    """The demonstrator is clumsy: its hand trembles and veers to one side by `drift` radians, so it often misses."""
    env = Pointing()
    dice = numpy.random.default_rng(0)
    turn = numpy.array([[numpy.cos(drift), -numpy.sin(drift)], [numpy.sin(drift), numpy.cos(drift)]])
    for number in range(episodes):
        # With as many of each colour, a new model would long aim between the two blocks.
        colour = COLOURS[number % 3 == 0]
        # Validation has small seeds, and training those from 2**30 up.
        seen, _ = env.reset(seed=2**29 + number, options={"colour": colour})
        steps = []
        is_over = False
        while not is_over:
            action = (turn @ env.direction() + dice.normal(0, tremor, 2)).clip(-1, 1)
            steps.append((seen["camera"], seen["hand"], action))
            seen, _, terminated, truncated, _ = env.step(action)
            is_over = terminated or truncated
        pictures, states, actions = map(numpy.stack, zip(*steps, strict=True))
        yield {
            "instruction": f"go to the {colour} block",
            "images": {"camera": pictures},
            "state": states,
            "action": actions,
        }
