"""Plays an OpenEnv environment: `reset` gives the opening turn, and each action of the model is a `step`."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass

from pydantic import BaseModel, Field

from ng_core import Environment, Response, ToolError, Verdict
from ng_core.jsontext import Json, dumps
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, did_you_mean
from resources_servers.grading.answers import without_thinking
from resources_servers.openenv import actions
from resources_servers.openenv.config import OpenEnvConfig
from resources_servers.openenv.connection import Refusal
from resources_servers.openenv.sessions import Sessions


class Task(BaseModel):
    seed: int | None = None
    reset_args: Json = Field(default_factory=dict)


@dataclass(frozen=True)
class Shared:
    sessions: Sessions
    action_schema: Json


class OpenEnv(Environment[Task]):
    config: OpenEnvConfig
    shared: Shared

    @classmethod
    def generate_tasks(cls, config: OpenEnvConfig, split: str) -> Iterator[Json]:
        further = config.validation_reset_args if split == "validation" else {}
        for seed in config.seeds(split):
            yield {"seed": seed, "reset_args": further}

    @classmethod
    @asynccontextmanager
    async def lifespan(cls, config: OpenEnvConfig) -> AsyncIterator[Shared]:
        async with aclosing(Sessions(config)) as sessions:
            action_schema = await sessions.action_schema()
            if config.reply_field:
                _require_text_action(config.reply_field, action_schema)
            yield Shared(sessions, action_schema)

    async def setup(self) -> None:
        self._held = AsyncExitStack()
        self._is_mcp = actions.is_mcp(self.shared.action_schema)
        self._rewards: list[float | None] = []
        self._done = False
        reset_args = self.config.reset_args | self.task.reset_args
        if self.task.seed is not None:
            reset_args["seed"] = self.task.seed
        opening = self.shared.sessions.open(reset_args, self.task.seed)
        self._connection, self._first = await self._held.enter_async_context(opening)
        actions.require_hidden_fields(self._first.observation, self.config.hidden_fields)
        if self._first.done:
            raise MeshError(ErrorType.INVALID_TASK, "the episode is done as soon as it has been reset")

    async def tools_for_rollout(self) -> list[Json]:
        if self.config.reply_field:
            return []
        if not self._is_mcp:
            return [actions.step_tool(self.shared.action_schema)]
        listing = await self._connection.send("step", actions.LIST_TOOLS)
        if isinstance(listing, Refusal):
            raise listing.as_failure()
        return actions.mcp_tools(listing.observation)

    async def opening_turn(self) -> list[Json]:
        instructions = [{"role": "system", "content": self.config.instructions}] if self.config.instructions else []
        return [*instructions, {"role": "user", "content": self._shown(self._first.observation)}]

    async def call_tool(self, name: str, arguments: Json) -> str:
        if not self._is_mcp:
            return self._shown(await self._step(arguments))
        observation = await self._step({"type": "call_tool", "tool_name": name, "arguments": arguments})
        if "result" in observation:
            return actions.mcp_result_text(observation, self.config.mistake_pattern)
        return self._shown(observation)

    async def user_turn(self, response: Response) -> str | None:
        if not self.config.reply_field:
            return None
        reply = without_thinking(response.final_text)
        # The environment could not send half a surrogate pair back.
        text = reply.encode(errors="replace").decode()
        try:
            return self._shown(await self._step({self.config.reply_field: text}))
        except ToolError as mistake:
            return dumps({"error": str(mistake)}).decode()

    async def verify(self, response: Response) -> Verdict:
        given = [reward for reward in self._rewards if reward is not None]
        if self._done and not given:
            raise MeshError(ErrorType.NO_SCORE, "the episode is done, but none of its steps had a reward")
        # The sum has already been given turn by turn.
        reward = given[-1] if given and self.config.reward == "last" else 0.0
        if not self._done:
            reward += self.config.unfinished_reward
        return Verdict(reward=reward, done=self._done, step_rewards=self._rewards)

    async def close(self) -> None:
        await self._held.aclose()

    async def _step(self, action: Json) -> Json:
        """Take the action, note its reward, and return the observation."""
        result = await self._connection.send("step", action)
        if isinstance(result, Refusal):
            raise actions.blame(result, action, self.shared.action_schema, self.config.mistake_pattern)
        self._rewards.append(result.reward)
        if result.reward is not None and self.config.reward == "sum":
            self.reward_turn(result.reward)
        if result.done:
            self._done = True
            self.end_episode()
        return result.observation

    def _shown(self, observation: Json) -> str:
        return actions.observation_text(observation, self.config.hidden_fields)


def _require_text_action(field: str, action_schema: Json) -> None:
    """Otherwise every reply would count as the model's mistake."""
    fields = action_schema.get("properties", {})
    if actions.is_mcp(action_schema):
        raise UsageError("reply_field: this environment is played by calling its tools")
    if field not in fields:
        raise UsageError(f"reply_field: an action has no field '{field}'{did_you_mean(field, fields)}")
    if fields[field].get("type") in ("array", "object"):
        raise UsageError(f"reply_field: '{field}' does not take text")
    if others := set(action_schema.get("required", ())) - {field}:
        raise UsageError(f"reply_field: an action also needs '{min(others)}', which a reply can't give")
