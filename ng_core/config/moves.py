"""The moves that `auto` has made in a training run. They are kept in its folder, so that it resumes where they led."""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, TypeAdapter

from ng_core.atomic import atomic_write
from ng_core.config.splits import Split

FILE = "auto_placement.json"


class Estimate(NamedTuple):
    mean: float
    stderr: float


class Move(BaseModel, defer_build=True):
    # That of the checkpoint.
    step: int
    source: Split
    target: Split
    # `untried` until a step has been trained on the target, and `running` until enough have been to judge it.
    # A `return` undoes the move before it, which has `failed` or was `slower`, and is not judged.
    outcome: Literal["untried", "running", "faster", "no faster", "slower", "failed", "return"]
    # Of a step, before the move and after it.
    seconds_before: Estimate = Estimate(0, 0)
    seconds_after: Estimate | None = None
    # The logarithm of the model's time over the update's, before the move.
    log_balance: float = 0


def read_moves(folder: Path) -> list[Move]:
    """A file that can't be read costs only the knowledge in it, so it counts as empty."""
    try:
        return TypeAdapter(list[Move]).validate_json((folder / FILE).read_bytes())
    except (OSError, ValueError):
        return []


def write_moves(folder: Path, moves: list[Move]) -> None:
    if not moves:
        (folder / FILE).unlink(missing_ok=True)
        return
    with atomic_write(folder / FILE, fsync=True) as file:
        file.write(TypeAdapter(list[Move]).dump_json(moves) + b"\n")
