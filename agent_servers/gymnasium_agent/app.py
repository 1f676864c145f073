"""NeMo Gym's agent for its servers of reset and step, such as games."""

from collections.abc import Iterator, Mapping

from pydantic import Field

from agent_servers.clients.model import ModelClient
from agent_servers.gymnasium_agent.stepping import Stepper, StepSession, StepTranscript
from agent_servers.result import Part, Result
from agent_servers.server import Agent, AgentConfig, RunMode
from agent_servers.tool_loop import LoopLimits, play
from ng_core.config.implementations import NEMO_GYM_SERVER
from ng_core.config.schema import Count, OpaqueConfig, ResourcesRef, ServerConfig
from ng_core.config.tree import KeyPath
from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError, bad_request
from ng_core.protocol.failure import Progress, RolloutFailure
from ng_core.protocol.responses import without_nulls
from ng_core.protocol.rollout import Rollout


class GymnasiumConfig(AgentConfig):
    """The agent resets one of NeMo Gym's gymnasium servers, and gives it each reply as a step. Rewards are summed."""

    resources_server: ResourcesRef = Field(description="The server of NeMo Gym's that is played.")
    max_steps: Count = Field(default=10, description="The most model calls in one episode.")

    def conflicts(self, servers: Mapping[str, ServerConfig]) -> Iterator[tuple[KeyPath, str]]:
        played = servers.get(self.resources_server.name)
        if played and not isinstance(played, OpaqueConfig) and NEMO_GYM_SERVER not in played.field_values():
            yield ("resources_server",), "is not one of NeMo Gym's servers; simple_agent plays any of Rollmesh's"


class GymnasiumAgent(Agent):
    config: GymnasiumConfig

    async def roll_out(self, row: Json, rollout: Rollout, model: ModelClient, mode: RunMode) -> Result:
        transcript = StepTranscript(without_nulls(row["responses_create_params"]))
        if transcript.params.get("stream"):
            raise bad_request("an agent can't stream its reply")
        resources = self.verifier()
        session = StepSession(resources, await resources.listing(), row, rollout)
        try:
            transcript.add_environment_turn(await session.reset())
            async with model.traced():
                termination = await self._play(transcript, model, session)
            played = {"response": transcript.response(), "termination": termination}
            fields = await session.score(played, may_redo=False)
        finally:
            session.end()
        return Result(fields, [Part("policy", fields, transcript.response_ids)])

    async def _play(self, transcript: StepTranscript, model: ModelClient, session: StepSession) -> str:
        limits = LoopLimits(self.config.max_steps, self.context.max_nesting)
        try:
            termination = await play(transcript, model, Stepper(session, transcript), limits)
        except MeshError as error:
            progress = Progress(response=transcript.response() if transcript.started else None)
            raise RolloutFailure.after(error, progress) from error.__cause__
        if termination == "completed" and transcript.why_last_reply_was_cut:
            return transcript.why_last_reply_was_cut
        return termination
