"""Drives a policy through a simulator: two calls for each step of a whole vector of environments."""

import contextlib
import random
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from fastapi import Query
from pydantic import Field

from agent_servers.embodied_agent.video import Video
from agent_servers.result import Result
from agent_servers.server import RunMode
from ng_core.background import Background, alongside
from ng_core.config.capabilities import Capability
from ng_core.config.schema import Count, ModelRef, OpaqueConfig, Operational, ResourcesRef, ServerConfig
from ng_core.config.tree import KeyPath
from ng_core.jsontext import Json, dumps
from ng_core.leases import Leases
from ng_core.protocol.arrays import Arrays, observation_in, pack, text_as_array, unpack
from ng_core.protocol.body import Done
from ng_core.protocol.episode import BulkRows
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, bad_request, state_lost
from ng_core.protocol.responses import as_items, text_of
from ng_core.protocol.rollout import Rollout
from ng_core.protocol.rows import RunRequest, ScoredRow
from ng_core.server.base import Server
from ng_core.server.call import BinaryReply, Call, JsonReply
from ng_core.server.routes import Route

if TYPE_CHECKING:
    from agent_servers.embodied_agent.recording import Recording

# Seconds for which an episode's bulk waits for a trainer that has stopped asking for it.
_BULK_LEASE = 300


class EmbodiedConfig(ServerConfig):
    """The agent drives an `action_model` through a simulator."""

    model_server: ModelRef = Field(description="The `action_model` that acts.")
    resources_server: ResourcesRef = Field(description="The simulator that it acts in, such as a `gymnasium_env`.")
    num_envs: Count = Field(
        default=1,
        description="Environments in one rollout. A step is two calls however many there are, and with one simple "
        "environment those calls are most of the cost, so use 8 or more.",
    )
    rollout_steps: Count | None = Field(
        default=None,
        description="In training, the chunks of actions that each environment plays, starting new episodes as needed. "
        "Unset, and in evaluation, each plays one episode.",
    )
    video_dir: Annotated[str | None, Operational] = Field(
        default=None,
        description="In collections and validations, each rollout's first environment is filmed to an MP4 file in "
        "this folder, and the row's `video` has its path. Unset, nothing is filmed.",
    )
    video_fps: Annotated[Count, Operational] = Field(default=30, description="Frames a second in those videos.")

    def declared_capabilities(self) -> set[Capability]:
        return {Capability.CUTS_EPISODES} if self.rollout_steps else set()

    def extras(self) -> dict[str, str]:
        return {"gymnasium": "numpy safetensors imageio_ffmpeg"}

    def conflicts(self, servers: Mapping[str, ServerConfig]) -> Iterator[tuple[KeyPath, str]]:
        needs = (
            ("model_server", self.model_server.name, Capability.GIVES_ACTIONS, "action_model"),
            (
                "resources_server",
                self.resources_server.name,
                Capability.SIMULATES,
                "gymnasium_env, libero or maniskill",
            ),
        )
        for field, key, capability, wanted in needs:
            server = servers.get(key)
            if server and not isinstance(server, OpaqueConfig) and capability not in server.declared_capabilities():
                yield (field,), f"'{key}' is no {wanted}"


class Task(RunRequest):
    """A row. Its prompt is the instruction; without one, the simulator gives that."""

    num_envs: Count | None = None
    seed: Annotated[int, Field(ge=0, lt=2**62)] | None = None
    reset_options: Json | None = None


class EmbodiedAgent(Server):
    kind = "responses_api_agents"
    config: EmbodiedConfig
    needs_prompts = False

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._closing = Background()
        self._held: Leases[Recording] = Leases(_BULK_LEASE)
        async with contextlib.aclosing(self.context.connect()) as self._mesh:
            with alongside(self._held.expire_forever(lambda _, recording: recording.forget())):
                yield

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/run", self.run, response_model=ScoredRow),
            Route("POST", "/bulk", self.bulk, limited=False, response_class=BinaryReply),
            Route("POST", "/close_session", self.close_session, limited=False),
        ]

    def gauges(self) -> dict[str, float]:
        return {"sessions": len(self._held)}

    async def bulk(self, wanted: BulkRows, call: Call) -> BinaryReply:
        """Rows of an array that `/run?bulk=true` has left out of this rollout's episode."""
        if (recording := self._held.renew(Rollout.of_request(call.header_values).id)) is None:
            raise state_lost("this rollout's arrays are gone: the agent has restarted, or nobody asked for them")
        return BinaryReply(recording.bulk_rows(wanted))

    async def close_session(self, call: Call) -> Done:
        """Let go of this rollout's arrays."""
        if recording := self._held.pop(Rollout.of_request(call.header_values).id):
            recording.forget()
        return Done()

    async def run(self, task: Task, mode: Annotated[RunMode, Query()], call: Call) -> JsonReply:
        """A row in, the scored row out."""
        from agent_servers.embodied_agent.recording import Recording

        config = self.config
        rollout = Rollout.of_request(call.header_values)
        params = task.responses_create_params
        if mode.verify_only:
            raise bad_request("a simulator's episode can't be scored again from its row")
        if params.temperature not in (None, 0, 1):
            raise bad_request("temperature must be 1, to sample actions, or 0, to take the likeliest")
        limit = config.rollout_steps if mode.episode else None
        recording = Recording(task.num_envs or config.num_envs, limit, for_training=mode.episode)
        try:
            fields = await self._scored(task, mode, rollout, recording)
        finally:
            if self._held.peek(rollout.id) is not recording:
                recording.forget()
        return JsonReply(Result(fields, []).added_to(call.fields))

    async def _scored(self, task: Task, mode: RunMode, rollout: Rollout, recording: "Recording") -> Json:
        """The fields that the rollout adds to its row."""
        config = self.config
        folder = Path(config.video_dir) if config.video_dir and not mode.episode else None
        with Video(folder, config.video_fps) as video:
            try:
                await self._play(task, rollout, recording, video)
            finally:
                # Nobody waits for this: a server that is down must not hold up the error.
                self._closing.start(self._close(rollout))
        fields = recording.summary()
        if task.responses_create_params.input == []:
            fields["instruction"] = recording.instruction
        if video.path:
            fields |= {"video": str(video.path), "video_rewards": recording.rewards_over_time(config.video_fps)}
        if mode.episode:
            holds_bulk = mode.bulk and recording.bulk_names
            fields["episode"] = recording.episode(rollout.id if holds_bulk else None).model_dump()
            if holds_bulk:
                self._held.add(rollout.id, recording)
        return fields

    async def _play(self, task: Task, rollout: Rollout, recording: "Recording", video: Video) -> None:
        from ng_core.client.channel import open_channel  # It loads aiohttp, which checking a config does not need.

        policy_key = self.config.model_server.name
        simulator_key = self.config.resources_server.name
        dice = random.Random(rollout.seed)
        greedy = task.responses_create_params.temperature == 0
        prefix = "greedy=true&" if greedy else ""
        start = {
            "num_envs": recording.num_envs,
            "seed": dice.getrandbits(30) if task.seed is None else task.seed,
            "options": task.reset_options,
            "autoreset": recording.limit is not None,
            "video": video.path is not None,
        }
        result = unpack(await self._mesh.call(simulator_key, "/reset", dumps(start), rollout=rollout))
        recording.instruction = _instruction_of(task, result, simulator_key)
        told = {"instruction": text_as_array(recording.instruction)}
        if greedy and task.seed is not None:
            # A flow policy starts from noise even then, and a row should get the same in every evaluation.
            dice = random.Random(task.seed)
        await video.add(result.pop("frames", None))
        async with (
            open_channel(self._mesh, policy_key, "/act", rollout) as policy,
            open_channel(self._mesh, simulator_key, "/step", rollout) as simulator,
        ):
            while observations := observation_in(result):
                # It also values the last observations of truncated episodes, which follow those that need an action.
                query = f"{prefix}seed={dice.getrandbits(63)}"
                chosen = unpack(await policy.call(pack(observations | told), query))
                count = recording.wants_actions(chosen["value"])
                if not count:
                    return
                result = unpack(await simulator.call(pack({"action": chosen["action"][:count]})))
                await video.add(result.pop("frames", None))
                recording.add(observations, chosen, result)

    async def _close(self, rollout: Rollout) -> None:
        with contextlib.suppress(MeshError):  # Its lease will run out.
            await self._mesh.call(self.config.resources_server.name, "/close_session", b"", rollout=rollout, wait=False)


def _instruction_of(task: Task, first: Arrays, simulator_key: str) -> str:
    """`first` is the simulator's reply to the reset."""
    prompt = task.responses_create_params.input
    if prompt != []:
        return "\n".join(text_of(item.get("content")) for item in as_items(prompt))
    if "instruction" not in first:
        message = f"the row has no prompt, and '{simulator_key}' gives no instruction that all its environments share"
        raise MeshError(ErrorType.INVALID_TASK, message)
    return first["instruction"].tobytes().decode(errors="replace")
