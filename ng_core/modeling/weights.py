"""The weight format, a folder of safetensors files as `save_pretrained` writes it, and pushing one to a server."""

import asyncio
import math
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ng_core.jsontext import Json, dumps, loads

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

Shapes = dict[str, list[int]]

_PIECE_BYTES = 8 * 1024 * 1024
_MAX_HEADER_BYTES = 100_000_000
# A float is infinite or NaN when its exponent bits are all set.
_EXPONENTS = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}
_SCAN_ELEMENTS = 2**24
# In a model's files, but not loaded with its language model.
_NOT_FOR_TEXT = re.compile(r"(^|\.)(visual|vision_tower|multi_modal_projector|mtp)\.|rotary_emb\.inv_freq$")


async def push_weights(mesh: "Mesh", key: str, folder: Path, version: int, *, shared: bool = True) -> None:
    """Have every replica of a model server load `folder`: from its own disk if `shared`, else over HTTP."""

    async def push(replica: int) -> None:
        source = {"path": str(folder.resolve())} if shared else {"upload": await _upload(mesh, key, replica, folder)}
        await mesh.call(key, "/weights", dumps({"version": version, **source}), replica=replica)

    await asyncio.gather(*map(push, range(len(mesh.book[key]))))


async def _upload(mesh: "Mesh", key: str, replica: int, folder: Path) -> str:
    upload = secrets.token_hex(8)
    for path in [*folder.glob("*.safetensors"), *folder.glob("*.safetensors.index.json"), *folder.glob("config.json")]:
        with path.open("rb") as file:
            while piece := await asyncio.to_thread(file.read, min(_PIECE_BYTES, mesh.max_body_bytes)):
                query = f"upload={upload}&file={path.name}&offset={file.tell() - len(piece)}"
                await mesh.call(key, f"/weights/upload?{query}", piece, replica=replica)
    return upload


def shapes_in(folder: Path) -> Shapes:
    return {name: entry["shape"] for _, name, entry, _ in _tensors(folder)}


def tensors_in(folder: Path) -> list[tuple[str, str, list[int]]]:
    """Each one's name, its type as safetensors writes it, and its shape."""
    return [(name, entry["dtype"], entry["shape"]) for _, name, entry, _ in _tensors(folder)]


def check_weights(folder: Path, expected: Shapes, tied_embeddings: bool) -> None:
    """Raise ValueError unless the folder holds whole, finite weights of the expected shapes.

    Engines load what they find and keep the rest, or die, so this comes first.
    """
    check_shapes(shapes_in(folder), expected, tied_embeddings, str(folder))
    check_finite(folder)


def check_shapes(found: Shapes, expected: Shapes, tied_embeddings: bool, source: str) -> None:
    optional = {name for name in {*found, *expected} if tied_embeddings and name.endswith("lm_head.weight")}
    optional |= {name for name in expected.keys() - found.keys() if _NOT_FOR_TEXT.search(name)}
    for name in sorted({*found, *expected} - optional):
        if found.get(name) != expected.get(name):
            here, wanted = found.get(name, "missing"), expected.get(name, "no such tensor")
            raise ValueError(f"{name} is {here} in {source}, but the model has {wanted}")


def check_finite(folder: Path) -> None:
    import numpy

    for path, name, entry, start in _tensors(folder):
        if entry["dtype"] in _EXPONENTS and (count := math.prod(entry["shape"])):
            dtype, exponent = _EXPONENTS[entry["dtype"]]
            bits: Any = numpy.memmap(path, dtype, "r", start + entry["data_offsets"][0], (count,))
            pieces = (bits[at : at + _SCAN_ELEMENTS] for at in range(0, count, _SCAN_ELEMENTS))
            if any(((piece & exponent) == exponent).any() for piece in pieces):
                raise ValueError(f"{name} in {folder} holds values that are not finite")


def _tensors(folder: Path) -> Iterator[tuple[Path, str, Json, int]]:
    """Each tensor's file, name, header entry, and where that file's data starts."""
    files, seen = sorted(folder.glob("*.safetensors")), set()
    if not files:
        raise ValueError(f"{folder} has no safetensors file")
    for path in files:
        try:
            with path.open("rb") as file:
                start = 8 + int.from_bytes(file.read(8), "little")
                header = loads(file.read(min(start - 8, _MAX_HEADER_BYTES)))
            header.pop("__metadata__", None)
            whole = start + max(entry["data_offsets"][1] for entry in header.values()) == path.stat().st_size
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            whole = False
        if not whole:
            raise ValueError(f"{path} is cut short or is no safetensors file")
        for name, entry in header.items():
            if name in seen:
                raise ValueError(f"{name} is in two files of {folder}")
            seen.add(name)
            yield path, name, entry, start
