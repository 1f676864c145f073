"""Which parts of an observation are cameras, and their images as [height, width, channels]."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
from gymnasium import spaces

from ng_core.protocol.arrays import Array

# A smaller table of bytes is a board, or a stack of vectors.
_MIN_GRAY_SIDE = 32


class Part(NamedTuple):
    """A space that holds no others, and the keys that lead to it."""

    keys: tuple[str | int, ...]
    space: Any

    @property
    def name(self) -> str:
        return "/".join(map(str, self.keys)) or "observation"

    @property
    def is_camera(self) -> bool:
        if not isinstance(self.space, spaces.Box) or self.space.dtype != numpy.uint8:
            return False
        shape = self.space.shape
        if len(shape) == 2:
            return min(shape) >= _MIN_GRAY_SIDE and bool((self.space.high == 255).all())
        return len(shape) in (3, 4)

    def of(self, observation: Any) -> Any:
        for key in self.keys:
            observation = observation[key]
        return observation


def parts_of(space: Any, keys: tuple[str | int, ...] = ()) -> Iterator[Part]:
    """In the order in which Gymnasium flattens them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        members = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, member in members:
            yield from parts_of(member, (*keys, key))
    else:
        yield Part(keys, space)


def channels_last(pixels: Any) -> Array:
    """A copy. The frames of a stack become channels, in their order."""
    image = numpy.asarray(pixels, numpy.uint8)
    if image.ndim == 4:
        return numpy.concatenate([channels_last(frame) for frame in image], axis=2)
    if image.ndim == 2:
        image = image[:, :, None]
    elif image.shape[2] > 4 and image.shape[0] < min(image.shape[1:]):
        image = numpy.moveaxis(image, 0, 2)
    return image.copy()
