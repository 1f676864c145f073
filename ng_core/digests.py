"""Digests of files, which may be as large as a model."""

import hashlib
from pathlib import Path

import xxhash


def file_digest(path: Path) -> str:
    """It tells a changed file from the same one, at about the speed of reading it. It is no defence against forgery."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
