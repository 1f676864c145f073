"""Plays TextArena's games as conversations. The policy has one seat, and a model of the mesh has the others."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing

from ng_core import Environment, Response, Verdict
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError
from ng_core.protocol.responses import ResponsesParams
from resources_servers.grading.answers import without_thinking
from resources_servers.textarena.config import TextArenaConfig
from resources_servers.textarena.games import obstacle, players_of
from resources_servers.textarena.processes import ForkServer, GameProcess
from resources_servers.textarena.tasks import Task, generate
from resources_servers.textarena.wire import Move, Outcome, Overrun, Start, Turn

_LOSS = -1.0
# A game ends at the second invalid move in a row.
_MOVES_TO_FORFEIT = 2
# A few games show a player nothing new after its invalid move, and a message can't be empty.
_NOTHING_NEW = "It is your turn again."
# In a row. A game that never comes back to the policy must not go on spending tokens.
_MAX_OPPONENT_MOVES = 1000


class TextArena(Environment[Task]):
    config: TextArenaConfig
    shared: ForkServer

    _game: GameProcess | None = None
    _position: Turn | Outcome | Overrun

    @classmethod
    @asynccontextmanager
    async def lifespan(cls, config: TextArenaConfig) -> AsyncIterator[ForkServer]:
        for game in config.game:
            if why := await asyncio.to_thread(obstacle, game):
                raise UsageError(why)
        with closing(ForkServer()) as fork_server:
            yield fork_server

    @classmethod
    def generate_tasks(cls, config: TextArenaConfig, split: str) -> Iterator[Json]:
        return generate(config, split)

    async def setup(self) -> None:
        game = self.task.game
        if players_of(game) > 1 and self.config.opponent_model_server is None:
            raise MeshError(ErrorType.INVALID_TASK, f"{game} has several players, so it needs opponent_model_server")
        self._conversations: dict[int, list[Json]] = defaultdict(list)
        self._game = await self.shared.fork(game)
        self._position = await self._game.send(Start(game, self.task.game_seed, self.config.move_timeout))

    async def opening_turn(self) -> str:
        observation = await self._next_observation()
        if observation is None:
            message = f"the opponent has ended {self.task.game} before the policy's first move"
            raise MeshError(ErrorType.NO_SCORE, message, retryable=True)
        return observation

    async def user_turn(self, response: Response) -> str | None:
        await self._play(without_thinking(response.final_text))
        return await self._next_observation()

    async def verify(self, response: Response) -> Verdict:
        position = self._position
        if isinstance(position, Turn):
            return _verdict(await self._unfinished_reward(), "The game was stopped before its end.", unfinished=True)
        if isinstance(position, Overrun):
            return _verdict(_LOSS, "The game could not read the move within move_timeout.", forfeited=True)
        seat = self.task.seat
        reward = position.rewards[seat]
        forfeited = position.forfeited[seat]
        if reward is None and not forfeited:
            raise MeshError(ErrorType.ENVIRONMENT_ERROR, f"{self.task.game} has ended without a reward for seat {seat}")
        return _verdict(
            # After a forfeit, some games give their error message in place of a reward.
            _LOSS if reward is None else reward,
            position.reasons[seat],
            forfeited=forfeited,
            opponent_forfeited=any(flag for other, flag in enumerate(position.forfeited) if other != seat),
        )

    async def close(self) -> None:
        if self._game:
            self._game.close()

    async def _play(self, move: str) -> None:
        assert self._game
        self._position = await self._game.send(Move(move))

    async def _unfinished_reward(self) -> float:
        """A loss. A solo game may give even less for a forfeit, and stalling must not be the way around that."""
        for _ in range(_MOVES_TO_FORFEIT if players_of(self.task.game) == 1 else 0):
            await self._play("")
            if isinstance(self._position, Outcome):
                return min(_LOSS, self._position.rewards[0] or 0)
        return _LOSS

    async def _next_observation(self) -> str | None:
        """Let the other seats move until it is the policy's turn. None means that the game is over."""
        for _ in range(_MAX_OPPONENT_MOVES):
            if not isinstance(turn := self._position, Turn):
                return None
            if turn.player == self.task.seat:
                return turn.observation or _NOTHING_NEW
            await self._play(await self._opponent_move(turn))
            if isinstance(self._position, Overrun):
                message = f"{self.task.game} could not read the opponent's move within move_timeout"
                raise MeshError(ErrorType.NO_SCORE, message, retryable=True)
        message = f"{self.task.game} has not come back to the policy in {_MAX_OPPONENT_MOVES} moves"
        raise MeshError(ErrorType.ENVIRONMENT_ERROR, message)

    async def _opponent_move(self, turn: Turn) -> str:
        assert self.config.opponent_model_server
        params = (self.config.opponent_responses_create_params or ResponsesParams()).model_dump(exclude_none=True)
        conversation = self._conversations[turn.player]
        conversation.append({"role": "user", "content": turn.observation or _NOTHING_NEW})
        reply = await self.ask_model(self.config.opponent_model_server, params | {"input": list(conversation)})
        # As a move it would be invalid, and our own limit would hand the policy a win.
        if reply.status not in (None, "completed"):
            fix = "it may need a higher opponent_responses_create_params.max_output_tokens"
            raise MeshError(ErrorType.NO_SCORE, f"the opponent's reply is {reply.status}; {fix}", retryable=True)
        move = without_thinking(reply.final_text)
        conversation.append({"role": "assistant", "content": move})
        return move


def _verdict(
    reward: float,
    reason: str | None,
    *,
    unfinished: bool = False,
    forfeited: bool = False,
    opponent_forfeited: bool = False,
) -> Verdict:
    flags = {"unfinished": unfinished, "forfeited": forfeited, "opponent_forfeited": opponent_forfeited}
    return Verdict(reward=reward, game_result=reason, metrics={name: float(flag) for name, flag in flags.items()})
