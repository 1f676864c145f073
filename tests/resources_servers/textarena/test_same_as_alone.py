"""Each game is played by TextArena alone, and then with the same moves through our servers, from every seat at once."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from resources_servers.textarena.games import family_of, playable_games, players_of
from tests.support.project import mesh
from tests.support.upstream import Upstream, error, responses_reply

NOTHING_NEW = "It is your turn again."


def played_alone(games, seed):
    tasks = [(game, players_of(game), seed) for game in games]
    command = [sys.executable, "-P", Path(__file__).with_name("alone.py"), json.dumps(tasks)]
    variables = os.environ | {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}
    return json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout)


def observations_in(messages):
    """What the player has been shown in all, at each of its turns."""
    texts = [message["content"] for message in messages if message.get("role") == "user"]
    news = ["" if text == NOTHING_NEW else text for text in texts]
    return ["".join(news[: count + 1]) for count in range(len(news))]


def repeats_the_moves(records):
    """A model that knows a move only for exactly what TextArena alone has shown."""
    moves = {}
    for record in records:
        turns = Counter()
        for turn in record["turns"]:
            turns[turn["player"]] += 1
            assert moves.setdefault((turn["observation"], turns[turn["player"]]), turn["move"]) == turn["move"]

    def behave(seen):
        shown = observations_in(seen.body["input"])
        if (shown[-1], len(shown)) not in moves:
            return error(400, f"TextArena alone never showed {shown[-1][-300:]!r}")
        reply = responses_reply({"input": ""})
        reply["output"][0]["content"][0]["text"] = moves[shown[-1], len(shown)]
        return 200, reply, {}

    return behave


def compare(project, games, seed):
    """Return the games that have ended as they do alone, and those of them that the policy has won by legal play."""
    records = played_alone(games, seed)
    seats = [(record, seat) for record in records for seat in sorted({turn["player"] for turn in record["turns"]})]
    project.write("in.jsonl", [{"game": record["game"], "game_seed": seed, "seat": seat} for record, seat in seats])
    server = {"textarena": {"game": games, "opponent_model_server": "model"}}
    with Upstream() as upstream:
        upstream.models = ["hosted"]
        upstream.behave = repeats_the_moves(records)
        project.write("mesh.yaml", mesh(upstream.model(), server, {"max_steps": None}))
        project.collect(f"+num_samples_in_parallel={min(len(seats), 128)}")
    same = set()
    won = set()
    for (record, seat), rollout in zip(seats, project.records(), strict=True):
        expected = [turn["observation"] for turn in record["turns"] if turn["player"] == seat]
        assert observations_in(rollout["response"]["output"]) == expected, record["game"]
        reward = record["rewards"][str(seat)]
        if isinstance(reward, str):  # These games give their error message as the reward for a forfeit.
            assert (rollout["reward"], rollout["metrics"]["forfeited"]) == (-1, 1), record["game"]
            continue
        assert rollout["reward"] == reward, record["game"]
        same.add(family_of(record["game"]))
        if record["is_legal"] and reward == 1:
            won.add(family_of(record["game"]))
    print(f"{len(seats)} rollouts of {len(games)} games; {len(same)} the same; {len(won)} won: {sorted(won)}")
    return same, won


@pytest.mark.catalogues
def test_games_give_what_they_give_alone(project):
    same, won = compare(project, [game for game in playable_games() if game.endswith("-v0")], seed=1)
    assert len(same) >= 60
    assert len(won) >= 10


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_variant_of_each_does_too(project):
    # The larger Sokoban takes half a minute to deal.
    variants = [game for game in playable_games() if not game.endswith("-v0") and game != "Sokoban-v0-medium"]
    games = list({family_of(game): game for game in variants}.values())
    same, _ = compare(project, games, seed=2)
    assert len(same) == len(games)
