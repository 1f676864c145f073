"""What a model is conditioned on, from the chat template through the engine to the trace."""

from collections.abc import Sequence
from dataclasses import dataclass, field

# Rows and columns, of a picture's tokens or its tiles. The model's family knows which.
Grid = tuple[int, int]


@dataclass(frozen=True)
class PlacedPicture:
    """A picture in a sequence. Its features stand in for the model's image token from `start` up to `end`.

    Anywhere else that token is one like any other, so a model that samples it conjures no picture.
    """

    digest: str
    start: int
    end: int
    grid: Grid
    # A data URL.
    url: str = field(repr=False, compare=False)


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    pictures: Sequence[PlacedPicture] = field(default=(), kw_only=True)

    def __len__(self) -> int:
        return len(self.ids)

    def followed_by(self, ids: list[int]) -> "Prompt":
        return Prompt(self.ids + ids, pictures=self.pictures)


def prefix_keys(ids: list[int], pictures: Sequence[PlacedPicture]) -> list[int]:
    """Return what two sequences must begin alike in to share any work. All pictures of one size have the same ids."""
    if not pictures:
        return ids
    keys = list(ids)
    for picture in pictures:
        keys[picture.start : picture.end] = [-1 - int(picture.digest, 16)] * (picture.end - picture.start)
    return keys[: len(ids)]
