"""What the server and a game's process say to each other: one pickled message at a time, after its length.

Both ends are ours, and a model's text is only ever a string inside a message.
"""

import pickle
import struct
from dataclasses import dataclass

LENGTH = struct.Struct("!Q")


@dataclass(frozen=True)
class Start:
    game: str
    seed: int
    cpu_seconds_per_move: float


@dataclass(frozen=True)
class Move:
    text: str


@dataclass(frozen=True)
class Turn:
    """The game waits for this player."""

    player: int
    # What TextArena's observation has gained since the player's last turn.
    observation: str


@dataclass(frozen=True)
class Outcome:
    """The game is over. The lists go by seat."""

    # None stands for what is no finite number.
    rewards: list[float | None]
    reasons: list[str | None]
    # Whether the player has used up the game's allowance of invalid moves.
    forfeited: list[bool]


@dataclass(frozen=True)
class Overrun:
    """The last move has used up its CPU time."""


@dataclass(frozen=True)
class Broken:
    """The game can't go on."""

    why: str


Reply = Turn | Outcome | Overrun | Broken


def encode(message: Start | Move | Reply) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data
