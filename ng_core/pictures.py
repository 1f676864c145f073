"""Pictures as data URLs, and the limits on them. A size is read from the header, before any pixel is decoded."""

import base64
import binascii
import io
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ng_core.jsontext import Json

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 50_000_000
# Every provider takes these. Pillow's other readers are never tried, since some of them run programs.
_MEDIA_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "WEBP": "image/webp", "GIF": "image/gif"}
_CONVERTED = ("BMP", "TIFF")
_DATA_URL_START = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class PictureError(ValueError):
    """The picture is too large, damaged, or no picture at all."""


class Picture:
    """A picture for the model to see, from a file's bytes, a `Path` or a Pillow image.

    Text is never taken for a path or a URL, so nothing that a model has written can name a file by mistake.
    """

    def __init__(self, source: "bytes | os.PathLike[str] | Image") -> None:
        if isinstance(source, os.PathLike):
            data = _read_file(source)
        elif isinstance(source, bytes | bytearray):
            data = bytes(source)
        elif _is_pillow_image(source):
            _refuse_many_pixels(source)
            data = _as_png(source)
        else:
            raise TypeError(f"a Picture is made of bytes, a Path or a Pillow image, not of a {type(source).__name__}")
        with _opened(data) as image:
            # Cameras write MPO, which is a JPEG with more frames after it.
            media_type = _MEDIA_TYPES.get("JPEG" if image.format == "MPO" else image.format or "")
            if media_type is None:
                data = _as_png(image)
                _refuse_many_bytes(len(data))
        self.url = f"data:{media_type or 'image/png'};base64,{base64.b64encode(data).decode()}"

    def as_part(self) -> Json:
        """Return it as a part of a message in the Responses API."""
        return picture_part(self.url)


def picture_part(url: str, detail: str | None = None) -> Json:
    return {"type": "input_image", "image_url": url, "detail": detail or "auto"}


def is_picture(value: Any) -> bool:
    return isinstance(value, Picture) or _is_pillow_image(value)


def part_of(picture: "Picture | Image") -> Json:
    return (picture if isinstance(picture, Picture) else Picture(picture)).as_part()


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def bytes_in(url: str) -> bytes:
    """Return the file that a data URL holds. Any other URL is refused, never fetched."""
    if not (start := _DATA_URL_START.match(url)):
        raise PictureError(f"a picture must be a data URL in Base64, and no file or address is read: {url[:60]!r}")
    _refuse_many_bytes((len(url) - start.end()) * 3 // 4 - 2)
    try:
        return base64.b64decode("".join(url[start.end() :].split()), validate=True)
    except (binascii.Error, ValueError):
        raise PictureError("the picture's data URL is not valid Base64") from None


def check_data_url(url: str) -> None:
    with _opened(bytes_in(url)):
        pass


def decode(url: str) -> "Image":
    """Return the picture in RGB, as a person sees it: upright, and on white where it is transparent."""
    with _opened(bytes_in(url)) as image:
        return _as_seen(image)


@contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    import PIL.Image

    _refuse_many_bytes(len(data))
    try:
        with PIL.Image.open(io.BytesIO(data), formats=[*_MEDIA_TYPES, *_CONVERTED]) as image:
            _refuse_many_pixels(image)
            yield image
    except PictureError:
        raise
    except PIL.Image.DecompressionBombError:
        raise PictureError(f"the picture has over {MAX_PIXELS:,} pixels, which is the limit") from None
    except PIL.UnidentifiedImageError:
        raise PictureError("the picture is not a PNG, JPEG, WebP, GIF, BMP or TIFF file") from None
    except Exception as error:  # Decoders raise what they like.
        raise PictureError(f"the picture is damaged: {error}") from None


def _as_seen(image: "Image") -> "Image":
    import PIL.Image
    import PIL.ImageOps

    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        # Pillow would cut every value off at 255.
        image = image.convert("I").point(lambda value: value * (1 / 257))
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _as_png(image: "Image") -> bytes:
    file = io.BytesIO()
    _as_seen(image).save(file, "PNG")
    return file.getvalue()


def _read_file(path: "os.PathLike[str]") -> bytes:
    try:
        status = os.stat(path)
        # A pipe would never end.
        if not stat.S_ISREG(status.st_mode):
            raise PictureError(f"the picture {path} is not a file")
        _refuse_many_bytes(status.st_size)
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PictureError(f"the picture {path} can't be read: {error.strerror}") from None


def _is_pillow_image(value: Any) -> bool:
    # Nobody can have one without having imported Pillow.
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def _refuse_many_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise PictureError(f"the picture has over {MAX_BYTES >> 20} MiB, which is the limit")


def _refuse_many_pixels(image: "Image") -> None:
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise PictureError(f"the picture has {width} x {height} pixels, and the limit is {MAX_PIXELS:,}")
