"""What simulators and their policies say to each other: named arrays, as the bytes of a safetensors file."""

from typing import Any

from pydantic import BaseModel

from ng_core.errors import bad_request

Array = Any
Arrays = dict[str, Array]

BINARY = {"content-type": "application/octet-stream"}
# An observation is the array `state`, and for each camera one whose name begins like this.
IMAGE = "image."


class Spaces(BaseModel, frozen=True, defer_build=True):
    """An environment's observations and actions. An action is a flat vector."""

    state_size: int
    # Each camera's height, width and channels.
    images: dict[str, tuple[int, int, int]]
    action_size: int
    # The number of choices for each part of a discrete action, or None for a continuous one.
    choices: list[int] | None


def pack(arrays: Arrays) -> bytes:
    import numpy
    import safetensors.numpy

    # safetensors would write a view's memory as it lies, whatever its strides.
    data: bytes = safetensors.numpy.save({name: numpy.ascontiguousarray(array) for name, array in arrays.items()})
    return data


def unpack(data: bytes) -> Arrays:
    import safetensors.numpy

    try:
        return safetensors.numpy.load(data)  # type: ignore[no-any-return]
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise bad_request(f"the body must be numpy arrays in the safetensors format: {error}") from None


def observation_in(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if name == "state" or name.startswith(IMAGE)}
