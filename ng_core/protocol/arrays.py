"""What simulators and their policies say to each other: named arrays, as the bytes of a safetensors file."""

from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from ng_core.jsontext import loads
from ng_core.protocol.errors import bad_request

Array = Any
Arrays = dict[str, Array]

BINARY = {"content-type": "application/octet-stream"}
# An observation is the array `state`, and for each camera one whose name begins like this.
IMAGE = "image."

_MAX_LAYOUTS, _MAX_KEPT_HEADER_BYTES = 256, 4096
# By header and size: each array's name, shape, type and offset.
_layouts: dict[tuple[bytes, int], list[tuple[str, Any, Any, int]]] = {}


class Spaces(BaseModel, frozen=True, defer_build=True):
    """An environment's observations and actions. An action is a flat vector."""

    state_size: int
    # Each camera's height, width and channels.
    images: dict[str, tuple[int, int, int]]
    action_size: int
    # The number of choices for each part of a discrete action, or None for a continuous one.
    choices: list[int] | None


# A rollout sends the same shapes at every step, and working out a header takes longer than the rest. So the
# library does that once for each layout.
def pack(arrays: Arrays) -> bytes:
    header, order = _header_for(tuple((name, array.dtype, array.shape) for name, array in arrays.items()))
    return b"".join([header, *(arrays[name].tobytes() for name in order)])


def unpack(data: bytes) -> Arrays:
    import numpy
    import safetensors.numpy

    key = (data[: 8 + int.from_bytes(data[:8], "little")], len(data))
    if layout := _layouts.get(key):
        buffer = bytearray(data)
        return {name: numpy.ndarray(shape, dtype, buffer, offset) for name, shape, dtype, offset in layout}
    try:
        arrays: Arrays = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise bad_request(f"the body must be numpy arrays in the safetensors format: {error}") from None
    if len(_layouts) == _MAX_LAYOUTS:
        _layouts.clear()
    if len(header := key[0]) <= _MAX_KEPT_HEADER_BYTES:
        starts = {name: len(header) + offsets[0] for name, offsets in _offsets(header).items()}
        _layouts[key] = [(name, array.shape, array.dtype, starts[name]) for name, array in arrays.items()]
    return arrays


def observation_in(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if name == "state" or name.startswith(IMAGE)}


@lru_cache(_MAX_LAYOUTS)
def _header_for(layout: tuple[tuple[str, Any, tuple[int, ...]], ...]) -> tuple[bytes, list[str]]:
    """And the order of the arrays after it."""
    import numpy
    import safetensors.numpy

    blank = safetensors.numpy.save({name: numpy.zeros(shape, dtype) for name, dtype, shape in layout})
    offsets = _offsets(header := blank[: 8 + int.from_bytes(blank[:8], "little")])
    return header, sorted(offsets, key=offsets.__getitem__)


def _offsets(header: bytes) -> dict[str, list[int]]:
    return {name: entry["data_offsets"] for name, entry in loads(header[8:]).items() if name != "__metadata__"}
