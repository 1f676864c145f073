"""What a task's own solution shows: whether the tests work, and which protected files they need from the agent."""

import asyncio

from resources_servers.hosting.sandbox_wire import Kind
from resources_servers.terminal_bench.results import Results
from resources_servers.terminal_bench.workspace import Workspace


class Reference:
    """One for each task, for as long as the server runs."""

    def __init__(self) -> None:
        # The kinds of change without which the solution scores less. None until its tests have given a result.
        self.needs: frozenset[Kind] | None = None
        self._one_at_a_time = asyncio.Lock()

    async def run(self, beside: Workspace, *, again: bool = False) -> str | None:
        """Why the tests give no result even without the agent, if so. A task without a solution is left as it is."""
        async with self._one_at_a_time:
            if self.needs is not None and not again:
                return None
            async with beside.twin() as workspace:
                trusted = workspace.folder.trusted | (self.needs or frozenset())
                if workspace.folder.solution.files:
                    await workspace.solve()
                    results, trusted = await least_trust(workspace, trusted)
                else:
                    results = await workspace.test(trusted)
            if not results.fault:
                self.needs = trusted
            return results.fault


async def least_trust(solved: Workspace, trusted: frozenset[Kind]) -> tuple[Results, frozenset[Kind]]:
    """The best results of a solution, and the fewest kinds of change that the tests must get for them."""
    protected = await solved.test(trusted)
    more = protected.might_need - trusted
    if protected.reward >= 1 or not more:
        return protected, trusted
    best = await solved.test(trusted | more)
    if not best.is_better_than(protected):
        return protected, trusted
    for kind in sorted(more):
        fewer = more - {kind}
        if fewer and not best.is_better_than(await solved.test(trusted | fewer)):
            more = fewer
    return best, trusted | more
