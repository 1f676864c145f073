"""The settings of a TextArena server."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from ng_core import EnvironmentConfig, ModelRef
from ng_core.config.schema import Count, Positive, ServerConfig, Whole
from ng_core.config.tree import KeyPath
from ng_core.protocol.responses import ResponsesParams
from resources_servers.textarena.games import check_name, playable_games, players_of


def _weighted(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return dict.fromkeys(names, 1) if is_list else value


def _known(weights: dict[str, float]) -> dict[str, float]:
    for game in weights:
        check_name(game)
    return weights


Mix = Annotated[dict[str, Positive], Field(min_length=1), BeforeValidator(_weighted), AfterValidator(_known)]


class TextArenaConfig(EnvironmentConfig):
    """The policy plays one seat of a TextArena game, and a model plays the others."""

    game: Mix = Field(
        description="The game of the generated tasks, such as `TicTacToe-v0`. For a mix, give a list of games, or a "
        "mapping from games to weights."
    )
    seed: Whole = Field(default=0, description="Chooses the generated tasks.")
    train_size: Count = Field(default=10_000, description="How many tasks are generated for training.")
    validation_size: Count = Field(default=100, description="How many held-out tasks are generated.")
    seat: Whole | None = Field(
        default=None,
        description="The policy's seat in generated games of several players, from 0. Unset, it takes each in turn.",
    )
    opponent_model_server: ModelRef | None = Field(
        default=None,
        description="The model that plays the other seats, which may be the policy. Unset, only solo games run.",
    )
    opponent_responses_create_params: ResponsesParams | None = Field(
        default=None,
        description="Parameters of the opponent's requests, such as `instructions`, `temperature` and "
        "`max_output_tokens`, but not `input`, `tools`, `stream` or `background`. Unset, its model's defaults hold.",
    )
    move_timeout: Positive = Field(
        default=10, description="Seconds of CPU time in which a game must read a move. An overrun loses the game."
    )

    @classmethod
    def choices(cls) -> dict[str, list[str]]:
        return {"game": playable_games()}

    def extras(self) -> dict[str, str]:
        return {"textarena": "textarena numpy"}

    def conflicts(self, servers: Mapping[str, ServerConfig]) -> Iterator[tuple[KeyPath, str]]:
        for game in self.game:
            if (players := players_of(game)) == 1:
                continue
            if self.opponent_model_server is None:
                yield ("game",), f"{game} has {players} players, so set opponent_model_server to the key of a model"
            if self.seat is not None and self.seat >= players:
                yield ("seat",), f"{game} has only the seats 0 to {players - 1}"

    @field_validator("opponent_responses_create_params")
    @classmethod
    def _plain_request(cls, params: ResponsesParams | None) -> ResponsesParams | None:
        for name in ("input", "tools", "stream", "background"):
            if getattr(params, name, None):
                raise ValueError(f"'{name}' can't be set: the server shows the opponent the game and awaits its move")
        return params
