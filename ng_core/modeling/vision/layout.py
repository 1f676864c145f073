"""Where pictures lie in a row of tokens from many sequences, and what that does to positions. No I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from ng_core.modeling.vision.families import VisionFamily
from ng_core.protocol.arrays import Array
from ng_core.protocol.prompt import PlacedPicture


class Span(NamedTuple):
    """Tokens of the row that follow each other in one sequence."""

    # Of the whole sequence.
    ids: list[int]
    pictures: Sequence[PlacedPicture]
    # Of its first token: the place in the row, and the position in the sequence.
    start: int
    position: int
    length: int


class Shown(NamedTuple):
    """All or a part of a picture in the row."""

    picture: PlacedPicture
    # Of the tokens that its features replace, and the number of the first of those features.
    places: Array
    first: int
    # How many features the whole picture must have.
    features: int


@dataclass(frozen=True)
class Layout:
    shown: list[Shown]
    # [3, token] with grid positions, else [1, token].
    rotary_positions: Array
    # [token]: how many of the tokens after it each one sees. None if none sees any.
    lookahead: "Array | None"


def lay_out(family: VisionFamily, positions: list[int], spans: Iterable[Span]) -> Layout:
    """`positions` has an entry for each token of the row. Spans without pictures may be left out."""
    rotary = numpy.tile(numpy.array(positions), (3 if family.has_grid_positions else 1, 1))
    lookahead = numpy.zeros(len(positions), dtype=numpy.int64)
    shown = []
    for span in spans:
        if family.has_grid_positions:
            _move_to_grids(rotary[:, span.start : span.start + span.length], span)
        for picture in span.pictures:
            if picture.start < span.position + span.length and span.position < picture.end:
                shown.append(_shown(picture, span, family.image_id))
    if family.is_bidirectional:
        for part in shown:
            lookahead[part.places] = part.features - 1 - part.first - numpy.arange(len(part.places))
    return Layout(shown, rotary, lookahead if lookahead.any() else None)


def _shown(picture: PlacedPicture, span: Span, image_id: int) -> Shown:
    positions = picture.start + numpy.flatnonzero(numpy.array(span.ids[picture.start : picture.end]) == image_id)
    first, last = positions.searchsorted([span.position, span.position + span.length])
    return Shown(picture, positions[first:last] - span.position + span.start, int(first), len(positions))


def _move_to_grids(rotary: Array, span: Span) -> None:
    """A picture's tokens have one time, and their rows and columns. Text goes on after the highest of those."""
    for picture in span.pictures:
        rows, columns = picture.grid
        begin = min(max(picture.start - span.position, 0), span.length)
        end = min(max(picture.end - span.position, 0), span.length)
        if begin < end:
            cells = numpy.arange(begin, end) + span.position - picture.start
            rotary[:, begin:end] += numpy.stack([0 * cells, cells // columns, cells % columns]) - cells
        rotary[:, end:] += max(rows, columns) - rows * columns
