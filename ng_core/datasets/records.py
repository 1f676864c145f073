"""What every format yields, and the checks on one record's text."""

from typing import Any

# The line, and the value or the reason why there is none.
Record = tuple[int, Any | ValueError]


def too_long(max_bytes: int) -> ValueError:
    return ValueError(f"the row is longer than {max_bytes} bytes (max_body_bytes)")


def as_utf8(text: str) -> bytes:
    """Files are decoded with surrogateescape, so that a bad byte fails its own row, here."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"byte 0x{ord(text[error.start]) & 0xFF:02x} is not valid in the file's encoding; "
            "save the file as UTF-8, or set dataset_encoding (such as cp1252)"
        ) from None
