"""Terminal tasks: the model works in a sandbox through `bash`, and then the task's tests score what it has left."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, Field

from ng_core import Environment, Response, ToolError, Verdict, tool
from ng_core.jsontext import Json
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.harness import HarnessExit, HarnessOrder, OpenedHarness
from ng_core.protocol.responses import as_items, text_of
from resources_servers.hosting.harness import Harness, HarnessHost
from resources_servers.hosting.sandbox_client import Sandbox, dev_node
from resources_servers.hosting.sandbox_wire import Kind
from resources_servers.terminal_bench.config import TerminalConfig
from resources_servers.terminal_bench.folders import read_task
from resources_servers.terminal_bench.reference import Reference, least_trust
from resources_servers.terminal_bench.results import Results
from resources_servers.terminal_bench.workspace import Workspace

if TYPE_CHECKING:
    from ng_core.client.mesh import Mesh


class Task(BaseModel):
    task_name: Annotated[str, Field(pattern=r"^\w[^/\x00]*$")]
    task_path: Path | None = None
    responses_create_params: Json = Field(default_factory=dict)


@dataclass(frozen=True)
class Shared:
    node: "Mesh | None"
    references: dict[Path, Reference] = field(default_factory=lambda: defaultdict(Reference))


class TerminalBench(Environment[Task], HarnessHost):
    config: TerminalConfig
    workspace: Workspace | None = None
    # Until the model has run a command, nothing that goes wrong is its doing.
    touched = False

    @classmethod
    @asynccontextmanager
    async def lifespan(cls, config: TerminalConfig) -> AsyncIterator[Shared]:
        async with dev_node(config) as node:
            yield Shared(node)

    async def setup(self) -> None:
        base = self.config.tasks_base_path
        task = self.task
        if (path := base / task.task_name if base else task.task_path) is None:
            raise MeshError(ErrorType.INVALID_TASK, "the row has only a task_name, so set tasks_base_path")
        self.folder = await asyncio.to_thread(read_task, path)
        sandbox = Sandbox(self, self.config, self.shared.node)
        self.harness = Harness(
            sandbox, self.folder.user, self.config.max_output_bytes, bashrc=not self.folder.is_harbor
        )
        self.workspace = Workspace(self.folder, self.config, sandbox)
        await self.workspace.open()

    @tool
    async def bash(self, command: str) -> str:
        """Run a command in a bash shell, which keeps its folder and variables. Commands get no keyboard input."""
        if "\0" in command:
            raise ToolError("a command can't hold a zero byte")
        self.touched = True
        seconds = self.config.command_timeout_sec
        assert self.workspace
        try:
            outcome = await self.workspace.run(command, seconds)
        except MeshError as error:
            raise ToolError(error.message) if error.type == ErrorType.SANDBOX_BROKEN else error from None
        status = f"killed after {seconds:g} s" if outcome.exit_code is None else f"exit status {outcome.exit_code}"
        ended = "; the shell has ended, and the next command gets a new one" if outcome.shell_ended else ""
        return f"{outcome.output.removesuffix(chr(10))}\n[{status}{ended}]".lstrip("\n")

    async def open_harness(self) -> OpenedHarness:
        await self.harness.open()
        # A task gives its solution the time that it gives an agent.
        return OpenedHarness(time_limit=self.folder.solution.timeout)

    async def run_harness(self, order: HarnessOrder) -> HarnessExit:
        self.touched = True
        return await self.harness.run(order)

    async def stop_harness(self) -> None:
        await self.harness.stop()

    async def verify(self, response: Response) -> Verdict:
        results = await (self._score_the_solution() if self.config.oracle else self._score_the_agent())
        trajectory = _trajectory(self.task.responses_create_params.get("input"), response)
        return Verdict(
            reward=results.reward,
            resolved=results.reward >= 1,
            parser_results=results.details,
            tests_timed_out=results.timed_out,
            test_output=results.output[-self.config.max_output_bytes :],
            withheld=results.withheld,
            num_user_turns=sum(turn["type"] != "assistant" for turn in trajectory),
            num_assistant_turns=sum(turn["type"] == "assistant" for turn in trajectory),
            trajectory=trajectory,
            turn_discount=self.config.turn_discount,
        )

    async def close(self) -> None:
        if self.workspace:
            await self.workspace.close()

    async def _score_the_solution(self) -> Results:
        assert self.workspace
        await self.workspace.solve()
        results, _ = await least_trust(self.workspace, self.folder.trusted)
        if results.fault:
            raise self._unusable(results)
        return results

    async def _score_the_agent(self) -> Results:
        """Its tests get no change that could steer them, unless the task's own solution needs that kind."""
        assert self.workspace
        reference = self.shared.references[self.folder.path]
        trusted = self.folder.trusted | (reference.needs or frozenset())
        results = await self._test(trusted)
        if results.reward < 1 and results.might_need - trusted and self.folder.solution.files:
            await reference.run(self.workspace)
            if reference.needs and reference.needs - trusted:
                results = await self._test(trusted | reference.needs)
        # An agent can break the tests as well as an outage can, and a task may be to mend them. This shows which.
        # Tests that can't be loaded may only miss the agent's code, and that does not pass like an outage.
        can_tell = self.folder.solution.files or not results.failed_to_load
        if results.fault and can_tell and await reference.run(self.workspace, again=not results.failed_to_load):
            raise self._unusable(results)
        return results

    async def _test(self, trusted: frozenset[Kind]) -> Results:
        assert self.workspace
        try:
            return await self.workspace.test(trusted)
        except MeshError as error:
            if not (error.type == ErrorType.SANDBOX_BROKEN and self.touched):
                raise
            return Results(output=error.message)

    def _unusable(self, results: Results) -> MeshError:
        reason = f"{results.fault}. {results.output[-500:]}"
        return MeshError(ErrorType.TESTS_UNUSABLE, f"the tests of {self.task.task_name} gave no result: {reason}")


def _trajectory(prompt: Any, response: Response) -> list[Json]:
    prompt_items = as_items(prompt or [])
    turns: list[Json] = [
        {"type": "user_input", "content": "\n\n".join(text_of(item.get("content")) for item in prompt_items)}
    ]
    for item in response.output:
        if item.type == "function_call_output":
            turns.append({"type": "observation", "content": item.output})
            continue
        if turns[-1]["type"] != "assistant":
            turns.append({"type": "assistant", "content": "", "tool_calls": []})
        if item.type == "function_call":
            turns[-1]["tool_calls"].append({"name": item.name, "arguments": item.arguments})
        elif item.type == "message":
            turns[-1]["content"] += text_of(item.content)
    return turns
