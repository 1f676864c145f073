"""Which of TextArena's games run here, and why the others don't. This goes by the source of TextArena 0.7.4.

No game that is listed as playable runs a move as code or calls another host.
"""

import sys

from ng_core.protocol.errors import did_you_mean

_BY_PLAYERS = {
    1: "2048 Blackjack Countdown Crosswords Cryptarithm FifteenPuzzle FrozenLake GuessTheNumber Hangman LightsOut "
    "LogicPuzzle Mastermind Minesweeper PegJump RushHour Secretary Set Slitherlink Sokoban Sudoku ThreeCardMonte "
    "TowerOfHanoi UltimateTexasHoldem WordLadder WordSearch Wordle",
    2: "Alquerque Battleship Breakthrough Briscola Checkers Chess Chopsticks ColonelBlotto ConnectFour Crusade "
    "DontSayIt GameOfPureStrategy GermanWhist Golf HighSociety IndianPoker IteratedMatchingPennies "
    "IteratedPrisonersDilemma IteratedRockPaperScissors IteratedStagHunt IteratedTwoThirdsAverage "
    "IteratedUltimatumGame KuhnPoker LetterAuction LiarsDice LinesOfAction MemoryGame NewRecruit Nim Othello PigDice "
    "QuantumTicTacToe ReverseTicTacToe SimpleBlindAuction SimpleNegotiation SimpleTak Snake SpellingBee "
    "SpiteAndMalice Surround Tak TicTacToe TruthAndDeception TwoDollar UltimateTicTacToe WildTicTacToe WordChains",
    3: "ThreePlayerGOPS ThreePlayerIPD ThreePlayerTicTacToe",
    4: "Codenames Taboo",
    6: "SecretMafia",
}
# Each playable game, with its number of players.
PLAYERS = {name: players for players, names in _BY_PLAYERS.items() for name in names.split()}

_BY_REASON = {
    "it calls a hosted model of its own": "Debate GuessWho ScenarioPlanning TwentyQuestions",
    "TextArena can't start or play it": "BabyAiText CharacterConclave Klondike ScorableGames UsedCar "
    "UsedCarNegotiation",
    "it pays more for a worse choice": "Bandit",
    "invalid moves can earn rewards far above a win's": "Poker",
    "invalid moves never end it": "MarketEntryGame PublicGoodsGame SantoriniBaseFixed",
    "some invalid moves crash it": "Stratego",
    "it rewrites its earlier observations, which a conversation can't do": "SettlersOfCatan",
}
REFUSED = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}

_NEED_PYTHON_3_12 = {"Checkers", "Chess", "IteratedStagHunt", "ReverseTicTacToe", "UltimateTexasHoldem"}
_WORDS = "corpora/words"
_TAGGER = "taggers/averaged_perceptron_tagger_eng"
_NLTK_DATA = {
    "Codenames": (_WORDS, _TAGGER),
    "DontSayIt": (_WORDS, _TAGGER),
    "Hangman": (_WORDS,),
    "LetterAuction": (_WORDS,),
    "SpellingBee": (_WORDS,),
    "WordChains": (_WORDS,),
    "WordLadder": (_WORDS,),
    "WordSearch": (_WORDS,),
    "Wordle": (_WORDS, _TAGGER),
}


def family_of(game: str) -> str:
    """The game's name without its version and variant: `Sudoku` for `Sudoku-v0-easy`."""
    return game.partition("-")[0]


def players_of(game: str) -> int:
    return PLAYERS[family_of(game)]


def check_name(game: str) -> str:
    """Raise ValueError for a game that can't be played on any machine. This needs no TextArena."""
    family = family_of(game)
    if family in REFUSED:
        raise ValueError(f"the game '{game}' is refused: {REFUSED[family]}")
    if family not in PLAYERS or family == game:
        raise ValueError(f"unknown game '{game}'{did_you_mean(game, [f'{name}-v0' for name in PLAYERS])}")
    if game.endswith(("-raw", "-train")):
        raise ValueError(f"'{game}' is only another view of a game; name '{game.rpartition('-')[0]}'")
    return game


def obstacle(game: str) -> str | None:
    """Why a game with a valid name can't be played with what is installed here, if it can't."""
    from textarena.envs.registration import ENV_REGISTRY

    family = family_of(game)
    if game not in ENV_REGISTRY:
        variants = [name for name in ENV_REGISTRY if family_of(name) == family and _has_valid_name(name)]
        return f"TextArena has no game '{game}'; it has {', '.join(variants) or 'none like it'}"
    if family in _NEED_PYTHON_3_12 and sys.version_info < (3, 12):
        return f"the game '{game}' needs Python 3.12 or newer; name such an interpreter in the server's `python` field"
    if missing := [path.partition("/")[2] for path in _NLTK_DATA.get(family, ()) if not _has_nltk_data(path)]:
        return f"the game '{game}' needs NLTK data; install it with: python -m nltk.downloader {' '.join(missing)}"
    return None


def playable_games() -> list[str]:
    from textarena.envs.registration import ENV_REGISTRY

    return [game for game in sorted(ENV_REGISTRY) if _has_valid_name(game) and not obstacle(game)]


def _has_valid_name(game: str) -> bool:
    try:
        check_name(game)
    except ValueError:
        return False
    return True


def _has_nltk_data(path: str) -> bool:
    import nltk

    # The downloader may leave a package zipped.
    for place in (path, f"{path}.zip"):
        try:
            nltk.data.find(place)
        except LookupError:
            continue
        return True
    return False
