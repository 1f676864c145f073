"""An agent that runs the tool loop in a session with each of its resources servers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import ClassVar

from pydantic import Field

from agent_servers.clients.model import ModelClient
from agent_servers.clients.resources import ResourcesClient
from agent_servers.clients.toolset import ToolServers, Toolset
from agent_servers.result import Part, Result
from agent_servers.server import Agent, AgentConfig, RunMode
from agent_servers.tool_loop import LoopLimits, play
from agent_servers.transcript import Transcript
from ng_core.config.schema import Count, ResourcesRef
from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.failure import Progress, RolloutFailure
from ng_core.protocol.responses import Response, ResponsesRequest, without_nulls
from ng_core.protocol.rollout import Rollout
from ng_core.server.call import Call, JsonReply
from ng_core.server.routes import Route


class ToolAgentConfig(AgentConfig):
    """The agent calls the model, runs its tool calls in order or lets the environment answer, and calls it again."""

    aliases: ClassVar[dict[str, str]] = {"max_turns": "max_steps"}

    max_steps: Count | None = Field(default=50, description="The most model calls in one episode. Null means no limit.")
    max_tool_output: Count | None = Field(
        default=50_000,
        description="The most characters of one tool result that the model gets. A longer one loses its middle, and "
        "says so. Null means no limit.",
    )
    tool_servers: list[ResourcesRef] = Field(
        default_factory=list,
        description="Further resources servers whose tools are always offered, such as `[search]` on a maths task. "
        "They do not verify, and the row need not fit their `Task`; two tools of one name stop the run.",
    )

    def scores_rollouts(self) -> bool:
        return super().scores_rollouts() and self.resources_server is not None


class ToolAgent(Agent):
    config: ToolAgentConfig

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with super().lifespan():
            further = [ResourcesClient(self.mesh, server.name, tools_only=True) for server in self.config.tool_servers]
            self._servers = ToolServers([self.resources, *further] if self.resources else further)
            self._limits = LoopLimits(self.config.max_steps, self.context.max_nesting, self.config.max_tool_output)
            yield

    def routes(self) -> list[Route]:
        return [*super().routes(), Route("POST", "/v1/responses", self.respond, response_model=Response)]

    async def request_for(self, row: Json) -> Json:
        """The first request to the model, before the servers' tools are added."""
        return without_nulls(row["responses_create_params"])

    async def roll_out(self, row: Json, rollout: Rollout, model: ModelClient, mode: RunMode) -> Result:
        self.verifier()
        with await self._servers.open(row, rollout) as tools:
            async with model.traced():
                transcript, played = await self._play(await self.request_for(row), tools, model)
            fields = await tools.sessions[0].score(played, may_redo=not mode.episode)
        return Result(fields, [Part("policy", fields, transcript.response_ids)])

    async def respond(self, body: ResponsesRequest, call: Call) -> JsonReply:
        """An episode, without a score."""
        row = {"responses_create_params": call.fields}
        rollout = Rollout.of_request(call.header_values)
        model = self.model_client(rollout, RunMode())
        with await self._servers.open(row, rollout) as tools:
            async with model.traced():
                transcript, _ = await self._play(await self.request_for(row), tools, model)
        return JsonReply(transcript.response())

    async def _play(self, params: Json, tools: Toolset, model: ModelClient) -> tuple[Transcript, Json]:
        if params.get("stream"):
            raise bad_request("an agent can't stream its reply")
        transcript = await tools.begin(params)
        try:
            termination = await play(transcript, model, tools if tools.sessions else None, self._limits)
        except MeshError as error:
            progress = Progress(response=transcript.response() if transcript.started else None)
            raise RolloutFailure.after(error, progress) from error.__cause__
        return transcript, {"response": transcript.response(), "termination": termination}
