"""Which verifier scores for an agent, and whether a saved response is all that it needs."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ng_core.client.directory import ServerInstance
from ng_core.protocol.errors import MeshError, UsageError

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

COLLECT_AGAIN = "Collect again with ng_collect_rollouts."


def verifier_of(agent: ServerInstance, servers: dict[str, ServerInstance]) -> str:
    # The config may lack the policy.
    referred = (servers[key] for key in agent.references if key in servers)
    verifier = next((server.process_name for server in referred if server.server_type == "resources_servers"), None)
    if agent.external:
        raise UsageError(f"'{agent.process_name}' runs elsewhere (url) and might call its model; use an agent here")
    if verifier is None or agent.name == "solver_judge":
        raise UsageError(f"'{agent.process_name}' does not take its reward from a verifier alone. {COLLECT_AGAIN}")
    return verifier


async def refuse_session_state(mesh: "Mesh", verifiers: Iterable[str]) -> None:
    for key in dict.fromkeys(verifiers):
        try:
            listing = await mesh.call_json(key, "/tools")
        except MeshError as error:
            if error.status not in (404, 405):
                raise
            listing = {}
        # Without tools, all that can have happened in a session is a conversation, and that is replayed.
        has_tools = listing.get("tools") or listing.get("chooses_tools")
        if "stateless" not in listing or (has_tools and not listing["stateless"]):
            fix = "If its verify reads only the task and the response, set `stateless = True` in its class"
            raise UsageError(
                f"the reward of '{key}' may need session state, which is not saved. {fix}; "
                "otherwise collect again with ng_collect_rollouts."
            )
