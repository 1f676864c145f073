"""The weight format, a folder of safetensors files as `save_pretrained` writes it. It needs no torch."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ng_core.jsontext import Json, loads

Shapes = dict[str, list[int]]

_MAX_HEADER_BYTES = 100_000_000
# A float is infinite or NaN when its exponent bits are all set.
_EXPONENTS = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}
_SCAN_ELEMENTS = 2**24
_ADAPTER_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# In a model's files, but not loaded with its language model.
_NOT_FOR_TEXT = re.compile(r"(^|\.)(visual|vision_tower|multi_modal_projector|mtp)\.|rotary_emb\.inv_freq$")


def shapes_in(folder: Path) -> Shapes:
    return {name: entry["shape"] for _, name, entry, _ in _tensors(folder)}


def check_weights(folder: Path, expected: Shapes, tied_embeddings: bool) -> None:
    """Raise ValueError unless the folder holds whole, finite weights of the expected shapes."""
    check_shapes(shapes_in(folder), expected, tied_embeddings, str(folder))
    check_finite(folder)


def check_shapes(found: Shapes, expected: Shapes, tied_embeddings: bool, source: str) -> None:
    optional = {name for name in {*found, *expected} if tied_embeddings and name.endswith("lm_head.weight")}
    optional |= {name for name in expected.keys() - found.keys() if _NOT_FOR_TEXT.search(name)}
    for name in sorted({*found, *expected} - optional):
        if found.get(name) != expected.get(name):
            here, wanted = found.get(name, "missing"), expected.get(name, "no such tensor")
            raise ValueError(f"{name} is {here} in {source}, but the model has {wanted}")


def adapted_layer(name: str) -> str | None:
    """The linear layer that one of an adapter's tensors belongs to, if that has a name as peft writes it."""
    match = _ADAPTER_TENSOR.fullmatch(name)
    return match[1] if match else None


def adapter_names(layer: str) -> tuple[str, str]:
    """Of the matrix down to the rank, and the one back up."""
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


def check_adapter(found: Shapes, rank: int, source: str) -> None:
    if not found:
        raise ValueError(f"{source} holds no tensor")
    for name in sorted(found):
        if (layer := adapted_layer(name)) is None:
            raise ValueError(f"{name} in {source} is no part of a plain LoRA adapter")
        down, up = (found.get(part, []) for part in adapter_names(layer))
        if not (len(down) == len(up) == 2 and down[0] == up[1] == rank):
            raise ValueError(f"{layer} has the matrices {down} and {up} in {source}, which is no pair of rank {rank}")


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
