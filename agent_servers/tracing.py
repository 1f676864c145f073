"""An agent's side of a trace: open it, keep it alive while the episode runs, read it, and close it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from ng_core.episode import Limits, Trace
from ng_core.errors import MeshError
from ng_core.rollout import Rollout
from ng_core.wire import ROLLOUT_SESSION

if TYPE_CHECKING:
    from ng_core.mesh import Mesh


@contextlib.asynccontextmanager
async def tracing(mesh: "Mesh", model: str, rollout: Rollout, limits: Limits) -> AsyncIterator[None]:
    """Inside, the rollout's calls to the model go to its signed path."""

    async def tell(method: str, headers: dict[str, str]) -> None:
        """If this fails, the lease ends the trace, or the next call reports that it is gone."""
        with contextlib.suppress(MeshError):
            await mesh.call(
                model, f"/rollouts/{rollout.id}", method=method, rollout=rollout, headers=headers, wait=False
            )

    async def renew_forever(lease: float) -> None:
        while True:
            await asyncio.sleep(lease / 4)
            await tell("PUT", {ROLLOUT_SESSION: "open"})

    body = limits.model_dump_json(include=set(Limits.model_fields)).encode()
    opened = await mesh.call_json(model, f"/rollouts/{rollout.id}", body, method="PUT", rollout=rollout)
    rollout.model_path = opened["path"]
    renewal = asyncio.create_task(renew_forever(opened["lease"]))
    try:
        yield
    finally:
        renewal.cancel()
        await tell("DELETE", {})


async def read_trace(mesh: "Mesh", model: str, rollout: Rollout) -> Trace:
    return Trace.model_validate_json(await mesh.call(model, f"/rollouts/{rollout.id}", rollout=rollout))
