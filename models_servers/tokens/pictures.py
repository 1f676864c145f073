"""Pictures on their way from chat messages through a template to token ids.

Meanwhile each is a mark in its message's text, so whatever rearranges messages keeps it in its place.
"""

import contextlib
import hashlib
import re
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ng_core.jsontext import Json
from ng_core.pictures import PictureError
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.picture_parts import has_pictures
from ng_core.protocol.prompt import Grid, PlacedPicture
from ng_core.protocol.responses import text_of

if TYPE_CHECKING:
    from ng_core.modeling.vision.processor import PictureProcessor

# It is given messages and tools.
Render = Callable[[list[Json], list[Json]], str]


class GivenPicture(NamedTuple):
    message_index: int
    digest: str
    url: str
    grid: Grid
    # How many image tokens it takes.
    tokens: int


class PictureMarks:
    def __init__(self, processor: "PictureProcessor") -> None:
        self._processor = processor
        self._family = processor.family
        secret = secrets.token_hex(12)
        self._mark_start = f"picture{secret}"
        self._mark = re.compile(rf"{self._mark_start}_\w{{32}}_(\d+)_(\d+)_")
        # The tokenizer is given the text on each side of this separately.
        self.seam = f"seam{secret}"
        self._reserved = re.compile("|".join(map(re.escape, self._family.reserved_tokens)))

    def mark(self, messages: list[Json], window: int) -> tuple[list[Json], list[GivenPicture]]:
        """Return the messages with marks for their pictures, and those pictures in order."""
        marked = []
        pictures: list[GivenPicture] = []
        tokens = 0
        for index, message in enumerate(messages):
            if not has_pictures(message.get("content")):
                marked.append(message)
                continue
            parts = []
            for part in message["content"]:
                if part["type"] == "image_url":
                    pictures.append(picture := self._read(index, part["image_url"]))
                    part = {"type": "text", "text": self._mark_of(picture)}
                    tokens += picture.tokens
                parts.append(part)
                # Now, so that no further picture is decoded for nothing.
                if tokens >= window:
                    size = f"its pictures alone take {tokens} tokens or more"
                    problem = f"the prompt is over the model's maximum context length of {window} tokens: {size}"
                    raise MeshError(ErrorType.CONTEXT_LENGTH_EXCEEDED, problem)
            marked.append(message | {"content": parts})
        return marked, pictures

    def render(self, render: Render, messages: list[Json], tools: list[Json]) -> str:
        """Return the template's text with each picture's tokens. A reserved token in anyone's text stays text."""
        messages = self._escaped(messages)
        tools = self._escaped(tools)
        marks = [mark for message in messages for mark in self._mark.finditer(text_of(message["content"]))]
        if not marks:
            return render(messages, tools)
        # A template for text alone raises what it likes.
        with contextlib.suppress(Exception):
            first, *rest = render(list(map(self._with_image_parts, messages)), tools).split(self._family.placeholder)
            if len(rest) == len(marks):
                return first + "".join(self._expansion(mark) + text for mark, text in zip(marks, rest, strict=True))
        # It has no place for a picture in one of these messages, so they stand in the text.
        text = render(messages, tools)
        return self._mark.sub(lambda mark: self._family.framed(self._expansion(mark)), text)

    def place(self, ids: list[int], pictures: list[GivenPicture], offset: int) -> list[PlacedPicture] | None:
        """Find the pictures in ids that begin at this position. None unless the ids hold just these."""
        positions = [at for at, id in enumerate(ids, offset) if id == self._family.image_id]
        if len(positions) != sum(picture.tokens for picture in pictures):
            return None
        placed = []
        first = 0
        for picture in pictures:
            end = positions[first + picture.tokens - 1] + 1
            placed.append(PlacedPicture(picture.digest, positions[first], end, picture.grid, picture.url))
            first += picture.tokens
        return placed

    def verify(self, ids: list[int], claimed: list[Json]) -> list[PlacedPicture]:
        """Return the pictures of a prompt that another server has made, if this model would place them alike."""
        verified: list[PlacedPicture] = []
        for claim in claimed:
            start = claim.get("start")
            end = claim.get("end")
            earliest = verified[-1].end if verified else 0
            if not (isinstance(start, int) and isinstance(end, int) and earliest <= start < end < len(ids)):
                raise bad_request("each picture needs a 'start' and an 'end' within the prompt, after the one before")
            placed = self.place(ids[start:end], [self._read(0, claim)], start)
            if not placed or (placed[0].start, placed[0].end, list(placed[0].grid)) != (start, end, claim.get("grid")):
                raise bad_request("this model's processor gives a picture other tokens than the prompt has for it")
            verified += placed
        return verified

    def _read(self, message_index: int, image: Any) -> GivenPicture:
        url = image.get("url") if isinstance(image, dict) else image
        if not isinstance(url, str):
            raise bad_request("a part of the type image_url needs a 'url'")
        digest = hashlib.sha256(url.encode(errors="replace")).hexdigest()[:32]
        try:
            grid = self._processor.grid_of(digest, url)
        except PictureError as error:
            raise bad_request(str(error)) from None
        tokens = self._family.expansion(grid).count(self._family.image_token)
        return GivenPicture(message_index, digest, url, grid, tokens)

    def _mark_of(self, picture: GivenPicture) -> str:
        """It has the digest, so that conversations which differ only in a picture differ in their text."""
        rows, columns = picture.grid
        return f"{self._mark_start}_{picture.digest}_{rows}_{columns}_"

    def _expansion(self, mark: re.Match[str]) -> str:
        return self._family.expansion((int(mark[1]), int(mark[2])))

    def _with_image_parts(self, message: Json) -> Json:
        text = text_of(message["content"])
        parts: list[Json] = []
        position = 0
        for mark in self._mark.finditer(text):
            parts += [{"type": "text", "text": text[position : mark.start()]}, {"type": "image"}]
            position = mark.end()
        if not parts:
            return message
        parts.append({"type": "text", "text": text[position:]})
        return message | {"content": [part for part in parts if part.get("text") != ""]}

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._reserved.sub(lambda token: token[0][0] + self.seam + token[0][1:], value)
        if isinstance(value, list):
            return [self._escaped(member) for member in value]
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(member) for key, member in value.items()}
        return value
