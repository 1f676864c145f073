"""A task, which is a game with a seed and a seat, and how tasks are generated."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from ng_core.config.schema import Whole
from ng_core.jsontext import Json
from resources_servers.textarena.config import TextArenaConfig
from resources_servers.textarena.games import check_name, players_of

# NumPy takes no larger seed.
_SEEDS = 2**32


class Task(BaseModel):
    game: Annotated[str, AfterValidator(check_name)]
    game_seed: Annotated[Whole, Field(lt=_SEEDS)]
    seat: Whole = 0

    @model_validator(mode="after")
    def _has_the_seat(self) -> Self:
        if self.seat >= players_of(self.game):
            raise ValueError(f"{self.game} has no seat {self.seat}; seats count from 0")
        return self


def generate(config: TextArenaConfig, split: str) -> Iterator[Json]:
    """Training has the even seeds and validation the odd ones, so they share none under any settings."""
    is_training = split == "train"
    size = config.train_size if is_training else config.validation_size
    seeds = range(0 if is_training else 1, _SEEDS, 2)
    dealt: Counter[str] = Counter()
    for seed in random.Random(f"{config.seed} {split}").sample(seeds, size):
        # The game that is furthest behind its share comes next, so that any first rows have the mix too.
        game = min(sorted(config.game), key=lambda name: (dealt[name] + 0.5) / config.game[name])
        seat = dealt[game] if config.seat is None else config.seat
        dealt[game] += 1
        yield {"game": game, "game_seed": seed, "seat": seat % players_of(game)}
