"""Whether a step's actions fit the environments. No I/O."""

import itertools

from ng_core.protocol.arrays import Array, Spaces
from ng_core.protocol.errors import bad_request


def check_actions(actions: "Array | None", spaces: Spaces, count: int) -> None:
    import numpy

    size = spaces.action_size
    choices = spaces.choices
    if actions is None or actions.ndim != 3 or actions.shape[::2] != (count, size) or not actions.size:
        raise bad_request(f"'action' must have the shape [{count}, chunk, {size}]")
    if choices and not (actions.dtype.kind in "iu" and _are_among(actions, choices)):
        raise bad_request(f"'action' must hold whole numbers from 0 to below {choices}")
    if not choices and not (actions.dtype.kind in "fiu" and numpy.isfinite(actions).all()):
        raise bad_request("'action' must hold finite numbers")


def _are_among(actions: Array, choices: list[int]) -> bool:
    """For the few numbers of a step, a loop takes a fraction of the time of numpy's calls."""
    return all(0 <= value < count for value, count in zip(actions.ravel().tolist(), itertools.cycle(choices)))
