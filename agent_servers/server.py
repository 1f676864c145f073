"""What every agent that plays rollouts shares: its routes, and its way to the model and the verifier."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated

from fastapi import Query
from pydantic import Field, model_validator

from agent_servers.clients.model import CallersModelClient, MeshModelClient, ModelClient
from agent_servers.clients.resources import ResourcesClient
from agent_servers.result import Result
from agent_servers.rllm import EpisodeReply, EpisodeRequest, write_episode
from ng_core.config.schema import ModelRef, ResourcesRef, ServerConfig
from ng_core.datasets.options import DatasetOptions
from ng_core.datasets.tasks import normalise
from ng_core.jsontext import Json
from ng_core.protocol.body import check
from ng_core.protocol.episode import Limits
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.headers import NO_ECHO
from ng_core.protocol.rollout import Rollout
from ng_core.protocol.rows import OUTPUT_FIELDS, RunRequest, ScoredRow, VerifyRequest, keep_aside
from ng_core.server.base import Server
from ng_core.server.call import Call, JsonReply
from ng_core.server.routes import Route


class AgentConfig(ServerConfig):
    """An agent that plays rollouts with a language model names that model and its verifier."""

    model_server: ModelRef | None = Field(
        description="The model that plays. It is null for an agent that serves only `/generate_episode`, whose caller "
        "brings the model."
    )
    resources_server: ResourcesRef | None = Field(
        default=None,
        description="The environment that verifies each episode, and whose tools the tool loop offers. Unset, only an "
        "agent whose own code gives the reward can score rollouts.",
    )

    def scores_rollouts(self) -> bool:
        return self.model_server is not None


class RunMode(Limits, extra="forbid"):
    """The query of `/run`."""

    episode: bool = False
    verify_only: bool = False
    # The caller fetches an episode's bulky arrays itself. Only a simulator's episode has any.
    bulk: bool = False

    @model_validator(mode="after")
    def _not_both(self) -> "RunMode":
        if self.verify_only and (self.episode or self.max_prompt_tokens or self.max_sequence_tokens):
            raise ValueError("an episode's tokens can't be had from a saved response")
        return self


class Agent(Server):
    kind = "responses_api_agents"
    config: AgentConfig

    async def roll_out(self, row: Json, rollout: Rollout, model: ModelClient, mode: RunMode) -> Result:
        """Play one episode and score it."""
        raise NotImplementedError

    def limits(self, mode: RunMode) -> Limits:
        return mode

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self.mesh = self.context.connect()
        reference = self.config.resources_server
        self.resources = ResourcesClient(self.mesh, reference.name) if reference else None
        async with aclosing(self.mesh):
            yield

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/run", self.run, response_model=ScoredRow),
            Route("POST", "/generate_episode", self.generate_episode, response_model=EpisodeReply),
        ]

    async def run(self, body: RunRequest, mode: Annotated[RunMode, Query()], call: Call) -> JsonReply:
        """A row in, the scored row out. With `verify_only`, the row's own `response` is scored."""
        rollout = Rollout.of_request(call.header_values)
        if mode.verify_only:
            return JsonReply(await self._score_again(call.fields, rollout))
        echo_request = not NO_ECHO.items() <= call.header_values.items()
        return JsonReply(await self.play_row(call.fields, rollout, mode, echo_request=echo_request))

    async def play_row(self, row: Json, rollout: Rollout, mode: RunMode, *, echo_request: bool) -> Json:
        _keep_outputs_aside(row)
        started = time.monotonic()
        model = self.model_client(rollout, mode)
        result = await self.roll_out(row, rollout, model, mode)
        if not (echo_request or "responses_create_params" in result.fields):
            del row["responses_create_params"]
        timings = {"seconds": time.monotonic() - started, "waited": rollout.waited}
        if mode.episode and model.trace:
            result.fields["episode"] = result.episode(model.trace).model_dump()
            timings["model_seconds"] = model.trace.model_seconds
        return result.added_to(row) | {"_ng_timings": timings}

    async def _score_again(self, row: Json, rollout: Rollout) -> Json:
        check(VerifyRequest, row)
        played = {"response": row.pop("response"), "termination": row.pop("termination", None)}
        _keep_outputs_aside(row)
        return Result(await self.verifier().score(row, rollout, played, may_redo=True), []).added_to(row)

    async def generate_episode(self, request: EpisodeRequest, call: Call) -> JsonReply:
        """rLLM's form of `/run`, in which the caller brings the model."""
        try:
            row = normalise(dict(request.task), DatasetOptions(), self.context.max_nesting)
        except ValueError as error:
            raise bad_request(f"task: {error}") from None
        model = CallersModelClient(self.mesh, request.inference_api_url)
        mode = RunMode(episode=not request.is_validation)
        result = await self.roll_out(row, Rollout.of_request(call.header_values), model, mode)
        return JsonReply({"episode": write_episode(result, request, model.calls)})

    def verifier(self) -> ResourcesClient:
        if self.resources is None:
            raise bad_request("this agent has no resources_server to score with")
        return self.resources

    async def refuse_conversations(self) -> None:
        """For an agent that would score an episode without having let the environment take its turns."""
        if self.resources and ((listing := await self.resources.listing()).speaks_first or listing.answers):
            message = f"'{self.resources.key}' takes turns in a conversation, which this agent does not play"
            raise MeshError(ErrorType.BAD_CONFIG, f"{message}; use simple_agent", status=422)

    def model_client(self, rollout: Rollout, mode: RunMode) -> ModelClient:
        if (reference := self.config.model_server) is None:
            raise bad_request("this agent has no model_server, so it serves /generate_episode only")
        return MeshModelClient(self.mesh, reference.name, rollout, self.limits(mode), wants_tokens=mode.episode)


def _keep_outputs_aside(row: Json) -> None:
    for name in row.keys() & OUTPUT_FIELDS:
        keep_aside(row, name)
