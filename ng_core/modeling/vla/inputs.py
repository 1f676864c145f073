"""From a simulator's observations to a policy's inputs, by name. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy

from ng_core.modeling.vla.blueprint import VlaBlueprint
from ng_core.protocol.arrays import IMAGE, Array, Arrays
from ng_core.protocol.errors import UsageError, did_you_mean

# In a table of demonstrations: the state as the policy takes it, so that none is selected from `state`.
POLICY_STATE = "policy_state"


@dataclass(frozen=True)
class Observations:
    # Each of the policy's picture inputs, in its order, as bytes of [batch, height, width, 3].
    images: dict[str, Array]
    state: Array  # [batch, state]
    instructions: list[str]


class InputMap:
    """Making one refuses a simulator that does not fit."""

    def __init__(self, blueprint: VlaBlueprint, picture_inputs: Sequence[str]) -> None:
        spaces = blueprint.spaces
        if spaces.choices:
            raise UsageError(f"the simulator's actions are discrete, and {blueprint.family} gives continuous ones")
        for name, camera in blueprint.cameras.items():
            if name not in picture_inputs:
                raise UsageError(f"cameras: the model has no input '{name}'; it has {', '.join(picture_inputs)}")
            if camera not in spaces.images:
                known = did_you_mean(camera, spaces.images) or "; it has none"
                raise UsageError(f"cameras.{name}: the simulator has no camera '{camera}'{known}")
            if (channels := spaces.images[camera][2]) != 3:
                raise UsageError(f"cameras.{name}: the camera '{camera}' has {channels} channels, not 3")
        self.cameras = {name: blueprint.cameras[name] for name in picture_inputs if name in blueprint.cameras}
        self._columns = _state_columns(blueprint) if blueprint.is_flow else []
        self.state_size = len(self._columns)

    def select(self, table: Arrays, rows: "Array | slice", instructions: list[str]) -> Observations:
        images = {name: table[IMAGE + camera][rows] for name, camera in self.cameras.items()}
        state = table[POLICY_STATE][rows] if POLICY_STATE in table else table["state"][rows].take(self._columns, 1)
        return Observations(images, state, instructions)


def _state_columns(blueprint: VlaBlueprint) -> list[int]:
    spaces = blueprint.spaces
    if blueprint.state == "all":
        return list(range(spaces.state_size))
    starts = dict(zip(spaces.state_parts, numpy.cumsum([0, *spaces.state_parts.values()]).tolist(), strict=False))
    columns: list[int] = []
    for part in blueprint.state:
        if part not in starts:
            known = did_you_mean(part, starts) if starts else "; its state has no names, so write `state: all`"
            raise UsageError(f"state: the simulator has no '{part}'{known}")
        columns += range(starts[part], starts[part] + spaces.state_parts[part])
    return columns
