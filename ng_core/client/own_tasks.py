"""The tasks that an agent or its environment generates, and which agents' rows need no prompt."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from ng_core.client.directory import ServerInstance
from ng_core.datasets.python_rows import TaskFile
from ng_core.datasets.reader import Row
from ng_core.datasets.tasks import PARAMS
from ng_core.protocol.errors import MeshError, UsageError

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

SPLITS = ("train", "validation")


def generators_for(agent: str, servers: Mapping[str, ServerInstance], *, or_unknown: bool) -> list[str]:
    """Of the agent and its verifier, those that generate tasks. Only its own process knows of an unread class."""
    owners = _with_its_verifier(agent, servers)
    known = [owner.process_name for owner in owners if owner.generates_tasks]
    unknown = [owner.process_name for owner in owners if owner.generates_tasks is None]
    return known or (unknown if or_unknown else [])


def promptless_among(agents: Iterable[str], servers: Mapping[str, ServerInstance]) -> frozenset[str]:
    """The agents whose rows need no prompt."""
    owners = ((agent, owner) for agent in agents for owner in _with_its_verifier(agent, servers))
    return frozenset(agent for agent, owner in owners if owner.writes_prompts)


def with_needed_prompt(row: Row, agent: str, promptless: frozenset[str]) -> Row:
    """In a mixed dataset, one agent's rows may do without a prompt while another's may not."""
    if row.data is None or row.data[PARAMS]["input"] or agent in promptless:
        return row
    return Row(row.line, None, f"no prompt, which '{agent}' needs")


async def fetch_tasks(mesh: "Mesh", keys: Iterable[str], split: str, folder: Path, limit: int | None) -> Path | None:
    """Save the split of the first of these servers that generates tasks. None if none does, or if it has no rows."""
    for key in keys:
        saved = TaskFile(folder)
        try:
            with saved.writing() as file:
                while page := await mesh.call(key, _path(split, file.tell(), limit)):
                    file.write(page)
        except MeshError as error:
            if error.status in (404, 405):
                continue
            raise UsageError(str(error)) from None
        return saved.path
    return None


def _path(split: str, offset: int, limit: int | None) -> str:
    query = {"offset": offset, "limit": limit} if limit else {"offset": offset}
    return f"/generated_tasks/{split}?{urlencode(query)}"


def _with_its_verifier(agent: str, servers: Mapping[str, ServerInstance]) -> list[ServerInstance]:
    referred = (servers[key] for key in servers[agent].references if key in servers)
    verifiers = [server for server in referred if server.server_type == "resources_servers"]
    return [servers[agent], *verifiers[:1]]
