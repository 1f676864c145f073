"""NeMo Gym's agent for tasks in which the next call is the answer: one reply, whose tool calls are scored, not run."""

from typing import Literal

from pydantic import Field

from agent_servers.clients.model import ModelClient
from agent_servers.result import Part, Result
from agent_servers.server import Agent, AgentConfig, RunMode
from agent_servers.tool_loop import LoopLimits, play
from agent_servers.transcript import Transcript
from ng_core.config.schema import ResourcesRef
from ng_core.jsontext import Json
from ng_core.protocol.errors import bad_request
from ng_core.protocol.responses import without_nulls
from ng_core.protocol.rollout import Rollout


class ToolSimulationConfig(AgentConfig):
    """The agent calls the model once, with the row's own tools, and has the reply verified. No tool is run."""

    resources_server: ResourcesRef = Field(description="The environment that verifies each reply.")
    max_steps: Literal[1] = Field(default=1, description="Some of NeMo Gym's files say this. It can only be 1.")


class ToolSimulationAgent(Agent):
    config: ToolSimulationConfig

    async def roll_out(self, row: Json, rollout: Rollout, model: ModelClient, mode: RunMode) -> Result:
        transcript = Transcript(without_nulls(row["responses_create_params"]))
        if transcript.params.get("stream"):
            raise bad_request("an agent can't stream its reply")
        async with model.traced():
            termination = await play(transcript, model, None, LoopLimits(1, self.context.max_nesting))
        played = {"response": transcript.response(), "termination": termination}
        fields = await self.verifier().score(row, rollout, played, may_redo=not mode.episode)
        return Result(fields, [Part("policy", fields, transcript.response_ids)])
