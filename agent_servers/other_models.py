"""Models that others' code calls beside the policy. Their traces show a failure that the code has swallowed."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from agent_servers.clients.model import MeshModelClient, ModelClient
from ng_core.protocol.episode import Limits
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.rollout import Rollout

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh


@asynccontextmanager
async def watched_urls(mesh: "Mesh", servers: Mapping[str, str], rollout: Rollout) -> AsyncIterator[dict[str, str]]:
    """`servers` has the key of the model for each part. Each gets a trace that is apart from the policy's."""
    async with AsyncExitStack() as traces:
        urls = {}
        for number, (part, server) in enumerate(servers.items()):
            own = Rollout(f"{rollout.id}.{number}", rollout.seed)
            urls[part] = await traces.enter_async_context(_watched(mesh, part, server, own))
        yield urls


@asynccontextmanager
async def _watched(mesh: "Mesh", part: str, server: str, rollout: Rollout) -> AsyncIterator[str]:
    client = MeshModelClient(mesh, server, rollout, Limits(), wants_tokens=False)
    try:
        async with client.traced_for_others({}):
            yield await client.base_url()
    except MeshError as error:
        if error.type != ErrorType.TIMEOUT:
            _check_answers(client, part, server)
        raise
    _check_answers(client, part, server)


def _check_answers(client: ModelClient, part: str, server: str) -> None:
    if (trace := client.trace) is None:
        return
    if trace.overflowed:
        raise MeshError(ErrorType.REQUEST_TOO_LONG, f"the prompt for '{part}' is too long", server=server)
    if failure := trace.fault or trace.last_error or trace.unanswered:
        raise failure.as_error()
    if any(reply.get("status") == "incomplete" for reply in trace.replies):
        raise MeshError(ErrorType.JUDGE_CUT_OFF, f"a reply of '{part}' was cut off by its token limit", server=server)
