"""Demonstrated episodes to mini-batches, in which each observation has the actions that followed it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy

from ng_core.config.implementations import load_function
from ng_core.modeling.vla.blueprint import VlaBlueprint
from ng_core.modeling.vla.inputs import POLICY_STATE
from ng_core.protocol.arrays import IMAGE, Array
from ng_core.protocol.errors import UsageError
from ng_core.protocol.weights import WeightsReport
from trainer_server.data.lerobot_files import read_lerobot
from trainer_server.data.table import MiniBatch
from trainer_server.policy_config import WarmStart

# In a table of demonstrations: the actions, as [row, horizon, action]. Its `steps` says how many of them are real.
DEMONSTRATED = "demonstrated"


@dataclass(frozen=True)
class _Episode:
    instruction: str
    # For each camera, what gives a step's picture.
    images: dict[str, Sequence[Array]]
    state: Array
    action: Array


class Demonstrations:
    """Making one reads and checks all episodes."""

    def __init__(self, options: WarmStart, policy: WeightsReport, seed: int) -> None:
        self.options = options
        self._blueprint = VlaBlueprint.model_validate(policy.blueprint)
        self._cameras = sorted(set(self._blueprint.cameras.values()))
        self._episodes: list[_Episode] = []
        try:
            for episode in self._read():
                self._episodes.append(self._checked(episode))
        except UsageError:
            raise
        except Exception as error:  # A user's function may raise anything.
            cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
            raise UsageError(f"warm_start.demonstrations: at episode {len(self._episodes)}: {cause}") from None
        if not self._episodes:
            raise UsageError(f"warm_start.demonstrations: {options.demonstrations} has no episode")
        self._places = [(episode, step) for episode in self._episodes for step in range(len(episode.action))]
        self._order = self._shuffled_forever(numpy.random.default_rng(seed % 2**63))

    def __len__(self) -> int:
        return len(self._places)

    def mini_batches(self, count: int) -> list[MiniBatch]:
        places = [self._places[next(self._order)] for _ in range(count * self.options.batch_size)]
        ahead = numpy.arange(self._blueprint.horizon)
        table = {
            IMAGE + camera: numpy.stack([episode.images[camera][step] for episode, step in places])
            for camera in self._cameras
        }
        table[POLICY_STATE] = numpy.stack([episode.state[step] for episode, step in places])
        table[DEMONSTRATED] = numpy.stack(
            [episode.action.take(step + ahead, 0, mode="clip") for episode, step in places]
        )
        table["steps"] = numpy.array([len(episode.action) - step for episode, step in places])
        table["instruction"] = numpy.array([episode.instruction for episode, _ in places], object)
        return [MiniBatch(table, rows) for rows in numpy.split(numpy.arange(len(places)), count)]

    def _read(self) -> Iterator[Any]:
        options = self.options
        if ".py:" in options.demonstrations:
            if options.columns:
                raise UsageError("warm_start.columns: applies only to a data set's folder")
            episodes: Iterable[Any] = load_function(options.demonstrations)(**options.kwargs)
            return iter(episodes)
        if options.kwargs:
            raise UsageError("warm_start.kwargs: applies only to a function")
        return read_lerobot(
            Path(options.demonstrations), self._cameras, self._blueprint.state_size > 0, options.columns
        )

    def _checked(self, episode: Any) -> _Episode:
        blueprint = self._blueprint
        needed = {"instruction", "images", "action", *(["state"] if blueprint.state_size else [])}
        if not (isinstance(episode, Mapping) and needed <= episode.keys()):
            raise ValueError(f"it must be a dict with {', '.join(sorted(needed))}")
        if not isinstance(episode["instruction"], str):
            raise ValueError("its instruction is no text")
        steps = len(episode["action"])
        action = _numbers(episode["action"], "action", steps, blueprint.spaces.action_size)
        given = episode["state"] if blueprint.state_size else numpy.zeros((steps, 0))
        state = _numbers(given, "state", steps, blueprint.state_size)
        for camera in self._cameras:
            pictures = episode["images"].get(camera, ())
            if len(pictures) != steps:
                raise ValueError(f"it has {steps} actions, and {len(pictures)} pictures from the camera '{camera}'")
            first = numpy.asarray(pictures[0])
            # Models resize their pictures, so these need only be like each other.
            sides = numpy.shape(self._episodes[0].images[camera][0])[:2] if self._episodes else first.shape[:2]
            if first.dtype != numpy.uint8 or first.shape != (*sides, 3):
                problem = f"its pictures from '{camera}' are {first.dtype} of {list(first.shape)}"
                raise ValueError(f"{problem}, but all must be uint8 of one [height, width, 3]")
        images = {camera: _kept(episode["images"][camera]) for camera in self._cameras}
        return _Episode(episode["instruction"], images, state, action)

    def _shuffled_forever(self, dice: numpy.random.Generator) -> Iterator[int]:
        while True:
            yield from dice.permutation(len(self._places)).tolist()


def _kept(pictures: Any) -> Any:
    """A function may fill the same buffer for its next episode. What reads its pictures on demand is left as it is."""
    return numpy.array(pictures) if type(pictures) in (numpy.ndarray, list) else pictures


def _numbers(given: object, name: str, steps: int, size: int) -> Array:
    array = numpy.array(given, numpy.float32)
    if not steps or array.shape != (steps, size):
        raise ValueError(
            f"its {name} has the shape {list(array.shape)}, and the policy needs [{steps or 'steps'}, {size}]"
        )
    if not numpy.isfinite(array).all():
        raise ValueError(f"its {name} holds numbers that are not finite")
    return array
