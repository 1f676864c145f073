"""What an environment says in a conversation, on the wire and in a saved response. No I/O."""

from pydantic import Field

from ng_core.jsontext import Json
from ng_core.protocol.body import Body
from ng_core.protocol.responses import Response

# They have two segments, so that no tool can have their name.
OPEN_PATH = "/session/open"
TURN_PATH = "/session/turn"
CALL_PATH = "/session/call"

ENVIRONMENT_ROLES = ("user", "system", "developer")
# The result of a call that comes after the one that has ended the episode.
EPISODE_HAS_ENDED = "the episode has ended, so this call was not run"


class Consultation(Body):
    """A model's reply to the environment. It is saved, so that the conversation can be replayed without that model."""

    request_digest: str
    response: Json


class EnvironmentTurn(Body):
    # As a response's output has them.
    messages: list[Json] = Field(default_factory=list)
    ended: bool = False
    consultations: list[Consultation] = Field(default_factory=list)


class Opening(EnvironmentTurn):
    # As a request declares them. None if the environment does not choose tools for each rollout.
    tools: list[Json] | None = None
    # A digest for each of the environment's attributes that holds plain data, if the conversation may be replayed.
    starting_state: dict[str, str] = Field(default_factory=dict)


class OpenRequest(Body):
    task: Json


class TurnRequest(Body):
    # The conversation so far.
    response: Response


class ToolRequest(Body):
    """A call to a tool that only this rollout has, and that so has no route."""

    name: str
    arguments: Json
