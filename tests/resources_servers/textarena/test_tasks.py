from collections import Counter

import pytest
from pydantic import ValidationError

from resources_servers.textarena.config import TextArenaConfig
from resources_servers.textarena.tasks import Task, generate


def rows(split, **fields):
    return list(generate(TextArenaConfig(**{"game": "Nim-v0", "train_size": 400} | fields), split))


def seeds(split, **fields):
    return {row["game_seed"] for row in rows(split, **fields)}


def test_the_seed_chooses_the_tasks_and_the_splits_share_none():
    assert rows("train") == rows("train") != rows("train", seed=1)
    assert (len(seeds("train")), len(seeds("validation"))) == (400, 100)
    assert {seed % 2 for seed in seeds("train")} == {0}
    assert {seed % 2 for seed in seeds("validation", seed=1)} == {1}


def test_games_are_mixed_by_weight_and_seats_taken_in_turn():
    mixed = rows("validation", game={"Nim-v0": 4, "Sudoku-v0": 1})
    found = Counter((row["game"], row["seat"]) for row in mixed)
    assert found == {("Nim-v0", 0): 40, ("Nim-v0", 1): 40, ("Sudoku-v0", 0): 20}
    assert [row["game"] for row in mixed[:10]].count("Sudoku-v0") == 2


def test_a_fixed_seat_is_for_games_that_have_several():
    found = {(row["game"], row["seat"]) for row in rows("validation", game=["Nim-v0", "Sudoku-v0"], seat=1)}
    assert found == {("Nim-v0", 1), ("Sudoku-v0", 0)}


def test_a_seat_or_an_opponent_that_is_missing_is_refused():
    with pytest.raises(ValidationError, match="Nim-v0 has no seat 2"):
        Task(game="Nim-v0", game_seed=0, seat=2)
    assert [path for path, _ in TextArenaConfig(game="Nim-v0", seat=2).conflicts({})] == [("game",), ("seat",)]
