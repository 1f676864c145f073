"""What agents and resources servers say to each other about tools and sessions. No I/O."""

from ng_core.jsontext import Json
from ng_core.protocol.body import Body

# Routes of a resources server, ours or NeMo Gym's, that a model must never reach as a tool.
RESERVED_TOOL_NAMES = frozenset(
    {"verify", "seed_session", "close_session", "renew_sessions", "aggregate_metrics"}
    | {"tools", "health", "metrics", "docs"}
)


class ToolListing(Body):
    # As a request declares them.
    tools: list[Json]
    # Whether the reward depends on the task and the response alone.
    stateless: bool
    session_lease: float
    # Whether it has an `opening_turn`, a `user_turn` and a `tools_for_rollout`.
    speaks_first: bool = False
    answers: bool = False
    chooses_tools: bool = False


class SeededSession(Body):
    # An agent of ours that seeds a session has missed `/tools`, and learns that from this.
    session_lease: float


class FirstCall(Body):
    """The body of a call to a tool with `X-Rollout-Session: new`, which opens the session too."""

    task: Json
    arguments: Json
    # The task is another environment's.
    tools_only: bool = False


class Renewal(Body):
    ids: list[str]
