"""The one-file API for tools and verifiers. `resources_servers.server` serves it over HTTP."""

import hashlib
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, TypeVar, overload

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, SecretStr, model_validator

from ng_core.config.capabilities import Capability
from ng_core.config.embedded_secrets import may_be_secret
from ng_core.config.schema import (
    DefinitionError,
    FurtherFiles,
    Implementation,
    ModelRef,
    Operational,
    Positive,
    Section,
    ServerConfig,
    Url,
)
from ng_core.episode_state import EpisodeState
from ng_core.jsontext import Json, dumps
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.headers import NAMED_MODEL_ONLY, NO_ECHO
from ng_core.protocol.responses import Response
from ng_core.protocol.rollout import Rollout
from ng_core.rewards import checked_parts, weighted_reward

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

TaskT = TypeVar("TaskT", bound=BaseModel)
Method = TypeVar("Method", bound=Callable[..., Any])
# What an environment says: text, which becomes a user's message, or messages with `role` and `content`.
Messages = str | Sequence[Mapping[str, Any]]
# The name of a tool that the environment has, or the `name`, `description` and `parameters` of one for `call_tool`.
ToolChoices = Iterable[str | Mapping[str, Any]]


class ToolError(Exception):
    """The model's mistake. Raised in a tool, its message goes back to the model and the episode goes on."""


class Verdict(BaseModel):
    """A rollout's reward. Further keyword arguments become fields of its line in the output.

    `rewards` names the parts of the reward. Without a `reward`, their sum under the config's `reward_weights` is it.
    """

    model_config = ConfigDict(extra="allow", defer_build=True)

    reward: float = Field(allow_inf_nan=False)

    if TYPE_CHECKING:

        def __init__(
            self, *, reward: float | None = None, rewards: Mapping[str, float] | None = None, **fields: Any
        ) -> None: ...

    @model_validator(mode="wrap")
    @classmethod
    def _sum_of_parts(cls, given: Any, validate: Callable[[Any], "Verdict"]) -> "Verdict":
        if not (isinstance(given, dict) and "rewards" in given and given.get("reward") is None):
            return validate(given)
        parts = checked_parts(given["rewards"])
        verdict = validate(given | {"reward": weighted_reward(parts, {}), "rewards": parts})
        # The server has the weights, and applies them to a reward that was not stated.
        verdict.model_fields_set.discard("reward")
        return verdict


class McpServer(Section):
    """A program that is started and spoken to over stdio, or a URL for streamable HTTP."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    command: str | None = Field(
        default=None,
        description="The program of a server over stdio, which runs outside any sandbox; `python` means the "
        "environment's own interpreter. Set either this or `url`.",
    )
    args: list[str] = Field(default_factory=list, description="The arguments of `command`.")
    env: dict[str, SecretStr] = Field(
        default_factory=dict, description="Environment variables for `command`. Their values are never shown."
    )
    cwd: Annotated[Path | None, Operational] = Field(
        default=None,
        description="The folder that `command` runs in; unset, the working folder. Of what it holds, only the programs "
        "that are run and their modules enter a run's fingerprint.",
    )
    url: Url | None = Field(
        default=None, description="The address of a server over streamable HTTP. Set either this or `command`."
    )
    headers: dict[str, SecretStr] = Field(
        default_factory=dict, description="Headers for each request to `url`. Their values are never shown."
    )
    tools: list[str] | None = Field(
        default=None, description="The names of the tools to offer. Unset, all are offered."
    )
    per_rollout: bool = Field(
        default=True,
        description="Gives each rollout its own connection, and over stdio its own process, from its first call. With "
        "false, all rollouts share one and its state, which saves those starts.",
    )

    @model_validator(mode="after")
    def _one_transport(self) -> "McpServer":
        others = {"command", "args", "env", "cwd"} if self.url else {"headers"}
        if not (self.url or self.command) or others & self.model_fields_set:
            raise ValueError("takes either command, with args, env and cwd, or url, with headers")
        return self


class EnvironmentConfig(ServerConfig):
    """Every environment has these fields. Subclass `EnvironmentConfig` to give yours more."""

    timeout: Annotated[Positive, Operational] = Field(
        default=600,
        description="Seconds for one tool call or verification. A thread that overruns can't be killed, so run "
        "anything that may hang in a process.",
    )
    session_lease: Annotated[Positive, Operational] = Field(
        default=600, description="Seconds after which a session that no live rollout renews is closed."
    )
    reward_weights: dict[str, FiniteFloat] = Field(
        default_factory=dict,
        description="The weight of each part of a verdict's `rewards`, as in `{format: 0.2}`. A part that is not named "
        "here has the weight 1. The weighted sum is the reward, unless the verdict states one.",
    )
    mcp_servers: dict[str, McpServer] = Field(
        default_factory=dict,
        description="MCP servers, each under a name, whose tools are offered beside the environment's own. They need "
        "the `mcp` extra.",
    )

    def declared_capabilities(self) -> set[Capability]:
        return {Capability.OFFERS_MCP_TOOLS} if self.mcp_servers else set()

    def further_files(self, fields: Json) -> FurtherFiles:
        programs = {}
        folders = []
        modules = []
        for name, server in self.mcp_servers.items():
            folder = Path(fields.get("mcp_servers", {}).get(name, {}).get("cwd") or "").resolve()
            for word in (server.command or "", *server.args):
                if word.endswith((".py", ".js", ".mjs", ".ts", ".sh")) and os.path.isfile(folder / word):
                    programs[f"mcp_servers.{name}: {Path(word).name}"] = (folder / word).resolve()
            # If the module is a package, its `__main__` is what runs.
            modules += [f"{module}.__main__" for flag, module in pairwise(server.args) if flag == "-m"]
            search_path = server.env["PYTHONPATH"].get_secret_value() if "PYTHONPATH" in server.env else ""
            folders += [folder, *(folder / part for part in search_path.split(os.pathsep) if part)]
        return FurtherFiles(programs, folders, modules)

    def digests_of_fields(self) -> dict[str, str | None]:
        """Every value of `env` is hidden, but one that is no secret must still count."""
        return {
            f"mcp_servers.{name}.env.{variable}": hashlib.sha256(os.fsencode(value)).hexdigest()[:16]
            for name, server in self.mcp_servers.items()
            for variable, hidden in server.env.items()
            if not may_be_secret(variable, value := hidden.get_secret_value())
        }


@overload
def tool(method: Method) -> Method: ...
@overload
def tool(*, timeout: float | None = None) -> Callable[[Method], Method]: ...


def tool(method: Method | None = None, *, timeout: float | None = None) -> Any:
    """Offer a method to the model. Its signature is the schema and its docstring the description.

    A call that runs for longer than `timeout` seconds is the model's mistake: it is told so, and the episode goes on.
    """
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise DefinitionError(f"a tool's timeout must be a positive number of seconds, not {timeout!r}")
    if method is None:
        return partial(tool, timeout=timeout)
    if not callable(method):
        raise DefinitionError(f"write a tool's time limit as @tool(timeout={method!r})")
    method.__rollmesh_tool__ = True  # type: ignore[attr-defined]
    method.__rollmesh_timeout__ = timeout  # type: ignore[attr-defined]
    return method


class Environment(Implementation, Generic[TaskT]):
    """Tools and a verifier. Each rollout gets its own instance, so state is plain attributes.

    Methods may be `def`, which run in a thread, or `async def`, which must not block. An exception
    other than a tool's `ToolError` fails the rollout: it gets no reward.
    """

    kind = "resources_servers"
    # True promises that `verify` reads only the task and the response, so that it can be redone alone.
    stateless: ClassVar[bool] = False

    config: EnvironmentConfig
    task: TaskT
    shared: Any
    _rollout: Rollout
    _rollmesh_episode: EpisodeState
    _mesh: Callable[[], "Mesh"]
    # What is open for this rollout alone, each with an `aclose`.
    _connections: dict[str, Any]

    @classmethod
    def check_definition(cls) -> None:
        if cls.verify is Environment.verify:
            raise DefinitionError(f"{cls.__name__} has no method verify(self, response)")

    @classmethod
    @asynccontextmanager
    async def lifespan(cls, config: Any) -> AsyncIterator[Any]:
        """Spans the server process. What it yields is every rollout's `self.shared`."""
        yield None

    def setup(self) -> Awaitable[None] | None:
        """Runs before the rollout's first tool call or its verification, with `self.task` set."""
        return None

    def tools_for_rollout(self) -> ToolChoices | Awaitable[ToolChoices]:
        """The tools that this rollout gets. It runs after `setup`. Without it, each rollout gets them all."""
        raise NotImplementedError

    def opening_turn(self) -> Messages | Awaitable[Messages | None] | None:
        """What follows the row's prompt, before the model's first reply."""
        return None

    def user_turn(self, response: Response) -> Messages | Awaitable[Messages | None] | None:
        """Answer a reply that called no tool. None ends the episode."""
        return None

    def end_episode(self) -> None:
        """Give the model no further turn once this tool call or `user_turn` has returned."""
        if not self._rollmesh_episode.turn:
            raise RuntimeError("end_episode() is for a tool or user_turn: the model has not had a turn yet")
        self._rollmesh_episode.ended = True

    def reward_turn(self, reward: float) -> None:
        """Add to the reward of the model's latest turn. The rollout's reward is the sum of these and `verify`'s."""
        episode = self._rollmesh_episode
        if not episode.turn:
            raise RuntimeError("reward_turn() is for a tool or user_turn: the model has not had a turn yet")
        if episode.lends_tools:
            raise RuntimeError("reward_turn() is for an agent's resources_server, and its tool_servers give no reward")
        if self.stateless:
            raise RuntimeError("reward_turn() keeps state, so remove `stateless = True`")
        if not math.isfinite(reward):
            raise ValueError(f"a turn's reward must be a finite number, not {reward}")
        episode.rewards[episode.turn] = episode.rewards.get(episode.turn, 0.0) + float(reward)

    def verify(self, response: Response) -> Verdict | float | Awaitable[Verdict | float]:
        """Score the finished rollout."""
        raise NotImplementedError

    async def ask_model(self, model: ModelRef, request: Json) -> Response:
        """Send a Responses request to a model of the mesh, such as a judge. Its tokens count as the run's."""
        episode = self._rollmesh_episode
        if episode.saved is not None:
            return Response.model_validate(episode.saved_reply_to(request))
        # A judge often shares the policy's endpoint, and one that ignores names would have the policy judge itself.
        headers = {NAMED_MODEL_ONLY: "true"} | NO_ECHO
        try:
            reply = await self._mesh().call_json(
                model.name, "/v1/responses", dumps(request), rollout=self._rollout, headers=headers
            )
        except MeshError as error:
            if (
                error.type == ErrorType.CONTEXT_LENGTH_EXCEEDED
            ):  # Further up, this type would mean the policy's context.
                error.type = ErrorType.REQUEST_TOO_LONG
            raise
        episode.record(request, reply)
        return Response.model_validate(reply)

    def close(self) -> Awaitable[None] | None:
        """Runs once when the rollout has ended, however it ended."""
        return None
