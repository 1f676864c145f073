"""The process that has TextArena loaded, and forks once for each game.

Games draw from the process-wide random generators and change their modules' state, so each needs a process of its own.
The server sends one socket for each game over standard input. A game ends when its socket closes.
"""

import gc
import math
import numbers
import os
import pickle
import random
import signal
import socket
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import chess
import nltk
import numpy
import textarena

from resources_servers.textarena.games import obstacle, players_of
from resources_servers.textarena.wire import LENGTH, Broken, Move, Outcome, Overrun, Reply, Start, Turn, encode

# Word games tag a whole dictionary when they start.
_CPU_SECONDS_TO_START = 300


class Table:
    """One game, and what each of its players has been shown."""

    def __init__(self, game: str, seed: int) -> None:
        # Some games draw before they seed, and one draws from NumPy.
        random.seed(seed)
        numpy.random.seed(seed)
        self._players = players_of(game)
        self._env = textarena.make(game)
        self._env.reset(num_players=self._players, seed=seed)
        self._shown: dict[int, str] = defaultdict(str)

    def turn(self) -> Turn | Broken:
        player, observation = self._env.get_observation()
        shown = self._shown[player]
        if not observation.startswith(shown):
            return Broken("it has rewritten an earlier observation")
        self._shown[player] = observation
        return Turn(player, observation.removeprefix(shown))

    def play(self, move: str) -> Reply:
        if not self._step(move):
            return self.turn()
        rewards, details = self._env.close()
        seats = range(self._players)
        return Outcome(
            rewards=[_finite((rewards or {}).get(seat)) for seat in seats],
            reasons=[_text(details[seat].get("reason")) for seat in seats],
            forfeited=[bool(details[seat]["invalid_move"]) for seat in seats],
        )

    def _step(self, move: str) -> bool:
        """Return whether the game is over."""
        try:
            done, _ = self._env.step(move)
        except chess.InvalidMoveError:
            # Chess lets this escape for a move such as [g8g8], before it has touched the board.
            self._env.state.set_invalid_move(reason="Illegal move.")
            done, _ = self._env.state.step()
        return bool(done)


def _finite(reward: Any) -> float | None:
    return float(reward) if isinstance(reward, numbers.Real) and math.isfinite(reward) else None


def _text(reason: Any) -> str | None:
    return None if reason is None else str(reason)


def messages(connection: socket.socket) -> Iterator[Start | Move]:
    stream = connection.makefile("rb")
    while header := stream.read(LENGTH.size):
        yield pickle.loads(stream.read(LENGTH.unpack(header)[0]))


@contextmanager
def cpu_limit(seconds: float, connection: socket.socket, last_words: Reply) -> Iterator[None]:
    """An overrun ends the process. An exception would not do, because some games catch them all."""

    def give_up(*_: object) -> None:
        with suppress(OSError):
            connection.sendall(encode(last_words))
        os._exit(0)

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    # This signal has no handler, so it also ends C code that never lets a handler run.
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds + 10)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def replies(connection: socket.socket) -> Iterator[Reply]:
    incoming = messages(connection)
    start = next(incoming, None)
    if not isinstance(start, Start):
        return
    if why := obstacle(start.game):
        yield Broken(why)
        return
    reply: Reply
    try:
        with cpu_limit(_CPU_SECONDS_TO_START, connection, Broken("it never finished starting")):
            table = Table(start.game, start.seed)
            reply = table.turn()
        yield reply
        for move in incoming:
            assert isinstance(move, Move)
            with cpu_limit(start.cpu_seconds_per_move, connection, Overrun()):
                reply = table.play(move.text)
            yield reply
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        yield Broken(f"{type(error).__name__} at {place.filename}:{place.lineno}: {str(error)[:300]}")


def main() -> None:
    # Word games call this when they are imported, even if they have their data.
    nltk.download = lambda *_, **__: False
    # Else a very long number in a move would crash the game that reads it.
    sys.set_int_max_str_digits(0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The kernel then reaps the games' processes.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=sys.stdin.fileno())
    # Else the collector would make each game copy the memory that they share.
    gc.freeze()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork():
                continue
            try:
                control.close()
                for reply in replies(connection):
                    connection.sendall(encode(reply))
            finally:
                os._exit(0)


if __name__ == "__main__":
    main()
