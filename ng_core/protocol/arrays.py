"""What simulators and their policies say to each other: named arrays, as the bytes of a safetensors file."""

import functools
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar

from pydantic import BaseModel, Field

from ng_core.protocol.errors import bad_request

# Every server imports this file, and most have no numpy.
if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"
Arrays = dict[str, Array]
ArrayOrTensor = TypeVar("ArrayOrTensor")

BINARY = {"content-type": "application/octet-stream"}
# An observation is the array `state`, and for each camera one whose name begins like this.
IMAGE = "image."


class Spaces(BaseModel, frozen=True, defer_build=True):
    """An environment's observations and actions. An action is a flat vector."""

    state_size: int
    # Each camera's height, width and channels.
    images: dict[str, Annotated[tuple[int, ...], Field(min_length=3, max_length=3)]]
    action_size: int
    # The number of choices for each part of a discrete action, or None for a continuous one.
    choices: list[int] | None
    # The name and size of each part of the state, in their order. Empty if the state has no named parts.
    state_parts: dict[str, int] = Field(default_factory=dict, exclude_if=lambda parts: not parts)


def pack(arrays: Arrays) -> bytes:
    """`safetensors.numpy.save` would work out each type's name anew, which is a tenth of a simulator's step."""
    import numpy
    from safetensors import TensorSpec, serialize

    # The library reads an array's memory as it lies, whatever its strides. These must live until it has.
    contiguous = {name: numpy.asarray(array, order="C") for name, array in arrays.items()}
    specs = {
        name: TensorSpec(
            dtype=_name_of(array.dtype),
            shape=array.shape,
            data_ptr=array.__array_interface__["data"][0],
            data_len=array.nbytes,
        )
        for name, array in contiguous.items()
    }
    return serialize(specs)


@functools.cache
def _name_of(dtype: "numpy.dtype[Any]") -> str:
    if dtype != dtype.newbyteorder("<"):
        raise ValueError(f"safetensors holds little-endian numbers, not {dtype}")
    return dtype.name


def unpack(data: bytes) -> Arrays:
    import safetensors.numpy

    try:
        return safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise bad_request(f"the body must be numpy arrays in the safetensors format: {error}") from None


def text_as_array(text: str) -> Array:
    import numpy

    return numpy.frombuffer(text.encode(errors="replace"), numpy.uint8)


def observation_in(arrays: dict[str, ArrayOrTensor]) -> dict[str, ArrayOrTensor]:
    return {name: array for name, array in arrays.items() if name == "state" or name.startswith(IMAGE)}
