import base64
import os

import PIL.Image
import pytest

from ng_core.pictures import MAX_BYTES, Picture, PictureError, decode
from tests.support.pictures import file_of, noise, png_that_claims


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "WEBP"])
def test_each_format_gives_the_same_pixels(format, tmp_path):
    (tmp_path / "misnamed.jpg").write_bytes(file_of(noise(0), format, lossless=True))
    url = Picture(tmp_path / "misnamed.jpg").url
    assert url.startswith("data:image/webp;" if format == "WEBP" else "data:image/png;")
    assert decode(url).tobytes() == noise(0).tobytes()


def test_a_picture_is_decoded_as_a_person_sees_it():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    assert decode(Picture(file_of(noise(0, 8, 4), "JPEG", exif=exif)).url).size == (4, 8)
    assert decode(Picture(file_of(PIL.Image.new("RGBA", (1, 1)))).url).getpixel((0, 0)) == (255, 255, 255)
    assert decode(Picture(file_of(PIL.Image.new("I;16", (1, 1), 257 * 100))).url).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize("side", [7100, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = png_that_claims(side, side)
    with pytest.raises(PictureError, match="50,000,000"):
        Picture(data)
    with pytest.raises(PictureError, match="50,000,000"):
        decode(f"data:image/png;base64,{base64.b64encode(data).decode()}")


def test_a_file_that_is_too_large_or_endless_is_not_read(tmp_path):
    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(PictureError, match="over 20 MiB"):
        Picture(tmp_path / "large.png")
    with pytest.raises(PictureError, match="not a file"):
        Picture(tmp_path / "pipe.png")


def test_text_never_names_a_file(tmp_path):
    noise(0).save(path := tmp_path / "a.png")
    with pytest.raises(TypeError, match="not of a str"):
        Picture(str(path))
    for url in (str(path), path.as_uri()):
        with pytest.raises(PictureError, match="must be a data URL"):
            decode(url)


def test_a_file_that_is_cut_off_is_refused():
    with pytest.raises(PictureError, match="damaged"):
        decode(Picture(file_of(noise(0, 64, 64))[:-2000]).url)
