"""The trainer's orders to its ranks, as bytes. They cross the network, so they are JSON, which can't carry code."""

from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from ng_core.protocol.weights import WeightsReport
from trainer_server.backends.base import Form
from trainer_server.config import TrainerConfig
from trainer_server.data.batching import TrainingSample

# Those of `load` make a learner, and the others are those of its methods.
_ARGUMENTS: dict[str, Any] = {
    "load": tuple[TrainerConfig, WeightsReport, Path | None],
    "update": tuple[list[list[TrainingSample]], float, int],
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


def decode(message: bytes) -> tuple[str, tuple[Any, ...]]:
    name, _, arguments = message.partition(b"\n")
    method = name.decode()
    return method, _adapter(method).validate_json(arguments)


@cache
def _adapter(method: str) -> TypeAdapter[tuple[Any, ...]]:
    # A number that is not finite must arrive as it is, so that the ranks skip that update as one process would.
    return TypeAdapter(_ARGUMENTS[method], config=ConfigDict(ser_json_inf_nan="constants"))
