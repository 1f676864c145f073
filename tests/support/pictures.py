"""Small pictures that differ from each other."""

import io
import random
import struct
import zlib

import PIL.Image

from ng_core import Picture


def noise(seed, width=8, height=8):
    return PIL.Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(3 * width * height))


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def url_of(seed, width=8, height=8):
    return Picture(noise(seed, width, height)).url


def png_that_claims(width, height):
    """Its pixels are those of a tiny picture, so decoding it would fail."""
    data = file_of(noise(0))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
