"""The trainer's orders to its ranks, as JSON and safetensors. They cross the network, so they must carry no code."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from ng_core.protocol.arrays import pack, unpack
from ng_core.protocol.weights import WeightsReport
from trainer_server.backends.base import Form
from trainer_server.config import TrainerConfig
from trainer_server.data.batching import TrainingSample
from trainer_server.data.table import MiniBatch

_TRANSITIONS = "update on transitions"
# Those of `load` make a learner, and the others are those of its methods.
_ARGUMENTS: dict[str, Any] = {
    "load": tuple[TrainerConfig, WeightsReport, Path | None],
    "update": tuple[list[list[TrainingSample]], float, int],
    _TRANSITIONS: tuple[list[str], list[list[int]], float, int],
    "evaluate": tuple[list[TrainingSample]],
    "hardware": tuple[()],
    "write": tuple[Path, Form],
    "share": tuple[Form, bool],
    "invitation_to_read": tuple[()],
    "save": tuple[Path],
    "finish": tuple[Path],
    "offload": tuple[bool],
}


def encode(method: str, arguments: tuple[object, ...]) -> bytes:
    return method.encode() + b"\n" + _adapter(method).dump_json(arguments, exclude_unset=True)


def shares_of_transitions(
    mini_batches: list[MiniBatch], learning_rate: float, version: int, ranks: int
) -> Iterator[bytes]:
    """Yield an order to update for each rank. Frames are large, so each rank gets only its own rows of the table."""
    table = mini_batches[0].table
    for rank in range(ranks):
        # A rank without a row still needs one to pass through the layers with the others.
        own = slice(min(rank, len(table["instruction"]) - 1), None, ranks)
        rows = [(batch.rows[batch.rows % ranks == rank] // ranks).tolist() for batch in mini_batches]
        order = encode(_TRANSITIONS, (table["instruction"][own].tolist(), rows, learning_rate, version))
        yield order + b"\n" + pack({name: array[own] for name, array in table.items() if name != "instruction"})


def decode(message: bytes) -> tuple[str, tuple[Any, ...]]:
    name, _, arguments = message.partition(b"\n")
    method = name.decode()
    if method == _TRANSITIONS:
        import numpy

        arguments, _, arrays = arguments.partition(b"\n")
        instructions, rows, *rest = _adapter(method).validate_json(arguments)
        table = unpack(arrays) | {"instruction": numpy.array(instructions, object)}
        return "update", ([MiniBatch(table, numpy.array(own, int)) for own in rows], *rest)
    return method, _adapter(method).validate_json(arguments)


@cache
def _adapter(method: str) -> TypeAdapter[tuple[Any, ...]]:
    # A number that is not finite must arrive as it is, so that the ranks skip that update as one process would.
    return TypeAdapter(_ARGUMENTS[method], config=ConfigDict(ser_json_inf_nan="constants"))
