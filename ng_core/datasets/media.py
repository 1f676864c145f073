"""Puts a row's pictures into its prompt. A row that needs other media must not be scored without them."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ng_core.datasets.columns import Columns, fold
from ng_core.jsontext import Json, dumps, loads_within
from ng_core.pictures import Picture, bytes_in, check_data_url, is_data_url, picture_part
from ng_core.protocol.responses import as_items, text_of

_COLUMN = re.compile(r"(?P<medium>image|video|audio)(s|_?(?P<number>\d+)|_(path|url|file)s?)?")
# As in verl, LLaVA and MMMU, and as a part of a message in TRL.
_PLACEHOLDER = re.compile(rb'<(image|video|audio)[ _]?\d*>|"type":"(image|video|audio)"')
_PICTURE_PLACEHOLDER = re.compile(r"<image[ _]?(\d*)>")
PICTURE_FILE = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic)$", re.IGNORECASE)
_WEB_ADDRESS = re.compile(r"https?://", re.IGNORECASE)


class ImageCell(dict[str, Any]):
    """A value of Hugging Face's `Image` type, which has `bytes` or a `path`."""


def unsent_media(column: str) -> ValueError:
    return ValueError(
        f"'{column}' holds media that the model would not get; "
        "set image_column if they are the prompt's pictures, or remove the column if the task does not need it"
    )


def attach_pictures(row: Json, request: Json, image_column: str | None, folder: Path | None) -> None:
    """Make each picture a part of the request, in place. Files are read only if the dataset has a `folder`."""
    items = as_items(request["input"])
    columns = _picture_columns(row, request, image_column, folder)
    if not columns:
        _refuse_empty_placeholder(row, request, items)
    if not columns and not any(isinstance(item.get(_content_key(item)), list) for item in items):
        return
    placing = _Placing(columns, folder)
    placed = [placing.fill(item) for item in items]
    placed = placing.with_the_rest(placed)
    if placed != items:
        request["input"] = placed
    for name, value in columns.items():
        if _holds_files(value):
            # The row would hold each picture twice.
            row.pop(name, None)


def _picture_columns(row: Json, request: Json, named: str | None, folder: Path | None) -> Json:
    """Return the columns whose pictures the prompt still lacks."""
    columns = dict([Columns(row).require(named, "image_column")]) if named and not has_input_image(request) else {}
    for name, value in row.items():
        if not value:
            continue
        known = _COLUMN.fullmatch(fold(name))
        if not known:
            if not named and _is_image_cell(value) and not has_input_image(request):
                raise unsent_media(name)
        elif _is_needed(value, request) or _names_a_picture(value, folder):
            if known["medium"] != "image":
                raise unsent_media(name)
            if not (named or has_input_image(request)):
                columns[name] = value
    return {name: value for name, value in columns.items() if value}


def _refuse_empty_placeholder(row: Json, request: Json, items: list[Json]) -> None:
    """In a row without any sign of pictures, `<image>` is only text, such as SVG's tag."""
    asked = (text_of(item.get("content")) for item in items if item.get("role") == "user")
    if not any(map(_PICTURE_PLACEHOLDER.search, asked)) or has_input_image(request):
        return
    for name, value in row.items():
        if _has_picture_ending(value) or _holds_files(value):
            raise ValueError(f"the prompt has a placeholder for a picture; set image_column if '{name}' holds it")
    for name in row:
        if (known := _COLUMN.fullmatch(fold(name))) and known["medium"] == "image":
            raise ValueError(f"the prompt has a placeholder for a picture, but '{name}' is empty")


def has_input_image(request: Json) -> bool:
    return b'"type":"input_image"' in dumps(request["input"])


def _is_needed(value: Any, request: Json) -> bool:
    """Text alone may be something else, such as a container's image."""
    has_file = any(isinstance(member, dict) and member.keys() & {"path", "image"} for member in _members(value))
    is_media = _has_picture_ending(value) or has_file or _holds_files(value)
    return is_media or bool(_PLACEHOLDER.search(dumps(request["input"])))


def _has_picture_ending(value: Any) -> bool:
    return any(isinstance(member, str) and PICTURE_FILE.search(member[-8:]) for member in _members(value))


def _names_a_picture(value: Any, folder: Path | None) -> bool:
    """A picture's file may have any name."""
    for name in _members(value):
        if folder and isinstance(name, str):
            with contextlib.suppress(ValueError):
                Picture(_file_named(name, folder))
                return True
    return False


def _file_named(name: str, folder: Path | None) -> Path:
    if folder is None:
        raise ValueError(f"only a dataset on this machine may name a picture's file, such as {name[:60]!r}")
    path = Path(unquote(name.removeprefix("file://")) if name.startswith("file://") else name)
    beside = folder / path
    return path if os.path.exists(path) and not os.path.exists(beside) else beside


def _members(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith('["'):
        # A CSV file has a list as JSON text.
        with contextlib.suppress(ValueError):
            value = loads_within(value.encode(), 2)
    return [member for member in value if member] if isinstance(value, list) else [value]


def _is_image_cell(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) else value, ImageCell)


def _holds_files(value: Any) -> bool:
    return any(
        is_data_url(member) if isinstance(member, str) else member.keys() & {"bytes", "base64", "image_url"}
        for member in _members(value)
        if isinstance(member, str | dict)
    )


def _content_key(item: Json) -> str:
    return "output" if item.get("type") == "function_call_output" else "content"


class _Placing:
    """It takes one row's pictures from its columns to their placeholders."""

    def __init__(self, columns: Json, folder: Path | None) -> None:
        self._folder = folder
        self._columns = ", ".join(f"'{name}'" for name in columns)
        # Under the numbers by which `<image 1>` names them.
        self._pictures: dict[int, Json] = {}
        for name, value in columns.items():
            known = _COLUMN.fullmatch(fold(name))
            first = int(known["number"]) if known and known["number"] else len(self._pictures) + 1
            for number, source in enumerate(_members(value), first):
                if number in self._pictures:
                    raise ValueError(f"two of {self._columns} hold picture {number}; set image_column")
                try:
                    self._pictures[number] = self._part_from(source)
                except ValueError as error:
                    raise ValueError(f"'{name}': {error}") from None
        self._unplaced = sorted(self._pictures)

    def fill(self, item: Json) -> Json:
        key = _content_key(item)
        content = item.get(key)
        # A reply's text is the model's, so it names no picture.
        if item.get("role") == "assistant" or item.get("type") == "reasoning":
            return item
        if isinstance(content, list):
            return item | {key: [filled for part in content for filled in self._fill_part(part)]}
        if isinstance(content, str) and self._has_placeholder(content):
            return item | {key: self._split(content)}
        return item

    def with_the_rest(self, items: list[Json]) -> list[Json]:
        """Without any placeholder, the pictures stand before the text of the user's first message."""
        if not self._unplaced:
            return items
        if len(self._unplaced) < len(self._pictures):
            raise ValueError(f"the prompt has no placeholder for picture {self._unplaced[0]} of {self._columns}")
        first = next((index for index, item in enumerate(items) if item.get("role") == "user"), None)
        pictures = [self._pictures[number] for number in self._unplaced]
        if first is None:
            return [*items, {"role": "user", "content": pictures}]
        content = items[first]["content"]
        parts = content if isinstance(content, list) else [{"type": "input_text", "text": content}]
        return [*items[:first], items[first] | {"content": pictures + parts}, *items[first + 1 :]]

    def _fill_part(self, part: Any) -> list[Any]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "input_text" and isinstance(part.get("text"), str) and self._has_placeholder(part["text"]):
            return self._split(part["text"])
        if kind == "input_image" and isinstance(part.get("image_url"), str):
            return [part | {"image_url": self._url_from(part["image_url"])}]
        if kind == "image":
            is_placeholder = not any(part.get(key) for key in ("image", "url", "path", "bytes"))
            return [self._take("") if is_placeholder else self._part_from(part)]
        return [part]

    def _has_placeholder(self, text: str) -> bool:
        return bool(self._pictures and _PICTURE_PLACEHOLDER.search(text))

    def _split(self, text: str) -> list[Json]:
        parts = []
        for index, piece in enumerate(_PICTURE_PLACEHOLDER.split(text)):
            if index % 2:
                parts.append(self._take(piece))
            elif piece:
                parts.append({"type": "input_text", "text": piece})
        return parts

    def _take(self, written_number: str) -> Json:
        number = int(written_number) if written_number else next(iter(self._unplaced), None)
        if number is None or number not in self._pictures:
            wanted = f"picture {number}" if written_number else "more pictures"
            raise ValueError(f"the prompt has a placeholder for {wanted}, but the row has {len(self._pictures)}")
        if number in self._unplaced:
            self._unplaced.remove(number)
        return self._pictures[number]

    def _part_from(self, source: Any) -> Json:
        return picture_part(self._url_from(source))

    def _url_from(self, source: Any) -> str:
        if isinstance(source, dict):
            return self._url_from_object(source)
        if not isinstance(source, str):
            raise ValueError(f"a picture must be a path, a data URL or a file's bytes, not a {type(source).__name__}")
        if is_data_url(source):
            check_data_url(source)
            return source
        # A provider fetches it. We never do.
        if _WEB_ADDRESS.match(source):
            return source
        return Picture(_file_named(source, self._folder)).url

    def _url_from_object(self, source: Json) -> str:
        """The first two are how a table's bytes become JSON."""
        data = source.get("bytes") or source
        if isinstance(data, dict) and isinstance(data.get("base64"), str):
            return Picture(bytes_in(f"data:;base64,{data['base64']}")).url
        if isinstance(data, str):
            return Picture(data.encode(errors="replace")).url
        for key in ("image_url", "image", "url", "path"):
            if source.get(key):
                return self._url_from(source[key])
        raise ValueError("a picture that is an object needs 'bytes', 'path', 'image' or 'url'")
