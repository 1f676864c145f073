"""Follow what a run spends on each model server, and keep it within `max_cost`."""

import asyncio
from typing import TYPE_CHECKING

from pydantic import ValidationError

from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError
from ng_core.protocol.usage import Usage, UsageReport

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh

_POLL_DEADLINE = 2


class Spending:
    """Model servers do the counting. Their totals are kept per process, so a restart loses only its last moment."""

    def __init__(self, models: list[str], saved: Json) -> None:
        self._earlier = {key: Usage(**saved.get(key, {})) for key in models}
        self._by_process: dict[str, dict[str, Usage]] = {key: {} for key in models}

    def by_model(self) -> dict[str, Usage]:
        return {key: sum(self._by_process[key].values(), earlier) for key, earlier in self._earlier.items()}

    def total(self) -> Usage:
        return sum(self.by_model().values(), Usage())

    def unpriced(self) -> list[str]:
        """The models whose cost is unknown now. An earlier part of the run may have had no prices."""
        return [key for key, seen in self._by_process.items() if sum(seen.values(), Usage()).cost is None]

    def known_cost(self) -> float:
        parts = [*self._earlier.values(), *(usage for seen in self._by_process.values() for usage in seen.values())]
        return sum(usage.cost or 0 for usage in parts)

    def why_to_stop(self, max_cost: float) -> str | None:
        if unpriced := self.unpriced():
            return f"stopped: {unpriced[0]} does not report its token usage, so max_cost can't be kept"
        if self.known_cost() >= max_cost:
            return f"stopped at max_cost ({max_cost:g}); raise it to go on"
        return None

    async def refresh(self, mesh: "Mesh", run_id: str) -> None:
        replicas = [instance for key in self._by_process for instance in mesh.book[key]]
        await asyncio.gather(*(self._poll(mesh, i.process_name, i.replica, run_id) for i in replicas))

    async def _poll(self, mesh: "Mesh", key: str, replica: int, run_id: str) -> None:
        seen = self._by_process[key]
        try:
            async with asyncio.timeout(_POLL_DEADLINE):
                reply = await mesh.call_json(key, f"/usage?run={run_id}", replica=replica, wait=False)
            report = UsageReport.model_validate(reply)
        except TimeoutError:
            return
        except (MeshError, ValidationError) as error:
            if isinstance(error, ValidationError) or error.status < 500:  # A foreign server keeps no count.
                seen["foreign"] = Usage(cost=None)
            return
        # Two polls can overtake each other.
        if report.usage.calls >= seen.get(report.process, report.usage).calls:
            seen[report.process] = report.usage


def can_afford(left: float, spent: float, finished: int, running: int) -> bool:
    """Whether to start one more rollout, judging by the `finished` ones that have cost `spent` so far.

    The number in flight grows only as fast as that estimate firms up, so the limit is passed by about one rollout.
    """
    return running == 0 or (running < 4 * finished and (running + 1) * spent / finished <= left)
