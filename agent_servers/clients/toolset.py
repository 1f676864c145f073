"""An agent's tools, from all of its resources servers, and which server each call of a rollout goes to."""

from typing import Self

from agent_servers.clients.resources import Listing, ResourcesClient, SessionClient
from agent_servers.transcript import Transcript
from ng_core.jsontext import Json
from ng_core.protocol.conversation import EnvironmentTurn
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, did_you_mean
from ng_core.protocol.picture_parts import ToolOutput
from ng_core.protocol.rollout import Rollout
from ng_core.protocol.sessions import RESERVED_TOOL_NAMES


class ToolServers:
    """The verifier is the first."""

    def __init__(self, servers: list[ResourcesClient]) -> None:
        self._servers = servers
        self._listings: list[Listing] = []
        self._owners: dict[str, int] = {}

    async def open(self, row: Json, rollout: Rollout) -> "Toolset":
        sessions = [SessionClient(server, await server.listing(), row, rollout) for server in self._servers]
        if (listings := [session.listing for session in sessions]) != self._listings:
            self._owners = _owners_among(sessions)
            self._listings = listings
        return Toolset(sessions, self._owners, rollout)


class Toolset:
    """One rollout's sessions, which answer its model. Leaving it closes them."""

    def __init__(self, sessions: list[SessionClient], owners: dict[str, int], rollout: Rollout) -> None:
        self.sessions = sessions
        self._rollout = rollout
        self._owners = owners
        # It does not list its tools, so it is asked for those that no other has.
        self._foreign = next((index for index, session in enumerate(sessions) if session.foreign), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for session in self.sessions:
            session.end()

    async def begin(self, params: Json) -> Transcript:
        """The conversation up to the model's first reply."""
        for session in self.sessions:
            await session.begin()
        if not (self.sessions and self.sessions[0].listing.needs_opening):
            return Transcript(self._with_tools(params, None))
        opening = await self.sessions[0].open_conversation()
        transcript = Transcript(self._with_tools(params, opening.tools))
        transcript.add_opening(opening)
        if not transcript.next_request()["input"]:
            message = "the row has no prompt, and the environment's opening_turn has said nothing"
            raise MeshError(ErrorType.INVALID_TASK, message, server=self.sessions[0].resources.key)
        return transcript

    @property
    def has_ended(self) -> bool:
        return self._rollout.ended

    def count_turn(self) -> None:
        self._rollout.turn += 1

    async def call_tool(self, name: str, arguments: Json) -> ToolOutput:
        return await self.sessions[self._owners.get(name, self._foreign or 0)].call_tool(name, arguments)

    async def user_turn(self, transcript: Transcript) -> EnvironmentTurn | None:
        first = self.sessions[0]
        return await first.user_turn(transcript.response()) if first.listing.answers else None

    def _with_tools(self, params: Json, chosen: list[Json] | None) -> Json:
        """`params` with tools: its own, else the verifier's; and in either case those of the further servers."""
        own: list[Json] = params.get("tools") or []
        tools = list(own)
        if chosen is not None:
            self._take_chosen(chosen)
            tools = among_chosen(own, self.sessions[0].listing.tools, chosen)
        declared = {tool["name"] for tool in own if tool["type"] == "function"}
        for index, session in enumerate(self.sessions):
            if session.resources.tools_only or not own:
                offered = session.listing.tools if index or chosen is None else chosen
                tools += [tool for tool in offered if tool["name"] not in declared]
        # Now, or only the rollouts in which the model calls it would fail.
        lacking = declared.difference(self._owners, RESERVED_TOOL_NAMES)
        if lacking and self.sessions and self._foreign is None:
            message = f"there is no tool '{min(lacking)}' as the row declares{did_you_mean(min(lacking), self._owners)}"
            raise MeshError(ErrorType.INVALID_TASK, message, server=self.sessions[0].resources.key)
        return params | {"tools": tools} if tools or own else params

    def _take_chosen(self, chosen: list[Json]) -> None:
        for tool in chosen:
            if other := self._owners.get(tool["name"]):
                raise _both_have(tool["name"], self.sessions[0], self.sessions[other])
        self._owners = self._owners | {tool["name"]: 0 for tool in chosen}


def among_chosen(declared: list[Json], listed: list[Json], chosen: list[Json]) -> list[Json]:
    """A row's own tools, less those that the environment has and has not given this rollout."""
    withheld = {tool["name"] for tool in listed} - {tool["name"] for tool in chosen}
    return [tool for tool in declared if tool.get("name") not in withheld]


def _owners_among(sessions: list[SessionClient]) -> dict[str, int]:
    """The index of each tool's server."""
    owners: dict[str, int] = {}
    for index, session in enumerate(sessions):
        if session.resources.tools_only and session.listing.needs_opening:
            message = "takes turns or chooses tools, which only an agent's resources_server can, not its tool_servers"
            raise MeshError(ErrorType.BAD_CONFIG, message, status=422, server=session.resources.key)
        for tool in session.listing.tools:
            if (other := owners.setdefault(tool["name"], index)) != index:
                raise _both_have(tool["name"], sessions[other], session)
    return owners


def _both_have(tool: str, first: SessionClient, second: SessionClient) -> MeshError:
    keys = f"'{first.resources.key}' and '{second.resources.key}'"
    return MeshError(ErrorType.BAD_CONFIG, f"{keys} both have a tool '{tool}'", status=422)
