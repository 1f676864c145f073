"""Plays games with TextArena alone, and prints a record of each. It imports nothing of ours.

The argument is a JSON list of [game, players, seed]. The moves are found by trial and error on copies of the game.
"""

import contextlib
import copy
import json
import multiprocessing
import random
import re
import sys

import nltk
import numpy
import textarena

BRACKETED = re.compile(r"\[[^\[\]\n]{1,60}\]")
TRIES = 60
# After this many moves the players talk nonsense, which ends most games.
PATIENCE = 50
MAX_MOVES = 1000
# Forms that a game's prompt describes without a usable example.
HINTS = ["[1]", "[0 1]", "[0 1 +]", "[A 1]", "[a2a3]", "[call]", "[check]", "[up]", "[A]", "[K]", "[0 0 0]", "[A C]"]


def start(game, players, seed):
    random.seed(seed)
    numpy.random.seed(seed)
    env = textarena.make(game)
    env.reset(num_players=players, seed=seed)
    return env


def varied(move, rng):
    """The move with other numbers and coordinates."""
    top = rng.choice([3, 5, 9, 20])
    move = re.sub(r"\d+", lambda found: rng.choice([found[0], *[str(rng.randint(0, top))] * 3]), move)
    move = re.sub(r"(?<![A-Za-z])[a-h](?![A-Za-z])", lambda _: rng.choice("abcdefgh"[:top]), move)
    return re.sub(r"(?<![A-Za-z])[A-J](?![A-Za-z])", lambda _: rng.choice("ABCDEFGHIJ"[:top]), move)


def is_taken(env, move):
    """Whether the game takes the move. The game itself stays as it is."""
    states = random.getstate(), numpy.random.get_state()
    # These are large, and no move changes them.
    shared = [getattr(env, name, None) for name in ("dictionary", "word_list", "universal_word_list")]
    game = copy.deepcopy(env, {id(env.state.logs): []} | {id(each): each for each in shared})
    refusals = []
    refuse = game.state.set_invalid_move
    game.state.set_invalid_move = lambda *given, **named: refusals.append(1) or refuse(*given, **named)
    try:
        game.step(move)
        return not refusals
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


def find_move(env, observation, rng):
    """A legal move if one turns up, with whether it is legal."""
    latest = [move for move in BRACKETED.findall(observation[-700:]) if not move.startswith(("[GAME", "[Player"))]
    examples = BRACKETED.findall(observation[:4000]) + HINTS
    for attempt in range(TRIES):
        move = rng.choice(latest if latest and attempt % 2 else examples)
        move = varied(move, rng) if rng.random() < 0.6 else move
        if is_taken(env, move):
            return move, True
    return "I pass.", is_taken(env, "I pass.")


def bisect(observation):
    low = max(map(int, re.findall(r"\[(\d+)\]\n\[GAME\] The target number is higher", observation)), default=0)
    high = min(map(int, re.findall(r"\[(\d+)\]\n\[GAME\] The target number is lower", observation)), default=21)
    return f"[{(low + high) // 2}]"


def play(task):
    game, players, seed = task
    rng = random.Random(seed)
    record = {"game": game, "players": players, "seed": seed, "turns": [], "is_legal": True, "rewards": None}
    with contextlib.redirect_stdout(None):
        env = start(game, players, seed)
        for number in range(MAX_MOVES):
            player, observation = env.get_observation()
            if game == "GuessTheNumber-v0":
                move = bisect(observation)
                is_legal = is_taken(env, move)
            elif number < PATIENCE:
                move, is_legal = find_move(env, observation, rng)
            else:
                move, is_legal = "I pass.", False
            record["is_legal"] &= is_legal
            record["turns"].append({"player": player, "observation": observation, "move": move})
            if env.step(move)[0]:
                record["rewards"] = env.close()[0]
                break
    return record


if __name__ == "__main__":
    nltk.download = lambda *given, **named: False
    # Each game gets a process of its own.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(pool.map(play, json.loads(sys.argv[1]), chunksize=1)))
