import ast
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from resources_servers.textarena.games import PLAYERS, REFUSED, check_name, family_of, obstacle

UNSAFE = {"eval", "exec", "sympify", "parse_expr", "subprocess", "system", "pickle", "requests", "urllib", "agents"}


@pytest.mark.parametrize(
    ("game", "message"),
    [
        ("Debate-v0-long", "refused: it calls a hosted model"),
        ("Bandit-v0", "refused: it pays more for a worse choice"),
        ("TicTacToe", "did you mean 'TicTacToe-v0'"),
        ("Doom-v0", "unknown game 'Doom-v0'"),
        ("Nim-v0-raw", "name 'Nim-v0'"),
    ],
)
def test_a_game_that_cannot_be_played_is_refused_by_name(game, message):
    with pytest.raises(ValueError, match=message):
        check_name(game)


@pytest.mark.catalogues
def test_each_game_is_either_playable_or_refused():
    from textarena.envs.registration import ENV_REGISTRY

    assert sorted([*PLAYERS, *REFUSED]) == sorted(set(map(family_of, ENV_REGISTRY)))


@pytest.mark.catalogues
def test_what_is_missing_here_is_named(monkeypatch):
    monkeypatch.setattr("nltk.data.path", [])
    assert obstacle("Wordle-v0").endswith("python -m nltk.downloader words averaged_perceptron_tagger_eng")
    assert obstacle("Nim-v0-huge").endswith("it has Nim-v0, Nim-v0-medium, Nim-v0-large")
    assert (obstacle("Chess-v0") is None) == (sys.version_info >= (3, 12))


@pytest.mark.catalogues
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_no_playable_game_runs_text_or_calls_a_host():
    from textarena.envs.registration import ENV_REGISTRY

    modules = {spec.entry_point.partition(":")[0] for game, spec in ENV_REGISTRY.items() if family_of(game) in PLAYERS}
    root = Path(find_spec("textarena").origin).parents[1]
    folders = {root.joinpath(*module.split(".")[:-1]) for module in modules}
    files = [file for folder in folders for file in folder.glob("*.py") if not file.name.startswith("test")]
    assert len(files) >= len(PLAYERS)
    for file in files:
        try:
            nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
        except SyntaxError:  # Then it can't be run here either.
            continue
        names = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "name", "module")}
        assert not names & UNSAFE, file
