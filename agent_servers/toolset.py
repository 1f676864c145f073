"""One rollout's tools, from all of its agent's resources servers, and which server each call goes to."""

from typing import Self

from agent_servers.resources import Resources, Session
from ng_core.errors import MeshError, did_you_mean
from ng_core.jsontext import Json
from ng_core.rollout import Rollout
from ng_core.wire import RESERVED_TOOL_NAMES


class Toolset:
    """Leaving it closes the sessions. The verifier's is the first."""

    def __init__(self, sessions: list[Session]) -> None:
        self.sessions = sessions
        self._owners: dict[str, Session] = {}
        # It does not list its tools, so it is asked for those that no other has.
        self._foreign = next((session for session in sessions if session.foreign), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for session in self.sessions:
            session.end()

    async def begin(self, params: Json) -> Json:
        """`params` with tools: its own, else the verifier's; and in either case those of the further servers."""
        own: list[Json] = params.get("tools") or []
        tools, declared = list(own), {tool["name"] for tool in own if tool["type"] == "function"}
        for session in self.sessions:
            for tool in session.listing.tools:
                if (other := self._owners.setdefault(tool["name"], session)) is not session:
                    keys = f"'{other.resources.key}' and '{session.resources.key}'"
                    raise MeshError("bad_config", f"{keys} both have a tool '{tool['name']}'", status=422)
                if tool["name"] not in declared and (session.resources.tools_only or not own):
                    tools.append(tool)
            await session.begin()
        # Now, or only the rollouts in which the model calls it would fail.
        if self.sessions and not self._foreign and (lacking := declared - RESERVED_TOOL_NAMES - self._owners.keys()):
            message = f"there is no tool '{min(lacking)}' as the row declares{did_you_mean(min(lacking), self._owners)}"
            raise MeshError("invalid_task", message, status=422, server=self.sessions[0].resources.key)
        return params | {"tools": tools} if tools else params

    async def call(self, name: str, arguments: Json) -> str:
        return await (self._owners.get(name) or self._foreign or self.sessions[0]).call_tool(name, arguments)


async def open_toolset(servers: list[Resources], row: Json, rollout: Rollout) -> Toolset:
    return Toolset([Session(server, await server.listing(), row, rollout) for server in servers])
