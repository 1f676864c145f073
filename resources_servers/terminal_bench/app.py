"""Terminal tasks: the model works in a sandbox through `bash`, and then the task's tests score what it has left."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from ng_core import Environment, Response, ToolError, Verdict, tool
from ng_core.config.schema import Count, FurtherFiles, Operational, Positive
from ng_core.datasets.task_folders import is_task
from ng_core.jsontext import Json
from ng_core.protocol.errors import MeshError
from ng_core.protocol.wire import as_items, text_of
from resources_servers.hosting.sandbox_client import Sandbox, SandboxedConfig, dev_node
from resources_servers.hosting.sandbox_wire import BROKEN, Outcome
from resources_servers.terminal_bench.folders import read_task
from resources_servers.terminal_bench.results import Results
from resources_servers.terminal_bench.testing import make_folders, run_tests

logger = logging.getLogger(__name__)


class TerminalConfig(SandboxedConfig):
    tasks_base_path: Annotated[Path | None, Operational] = None
    command_timeout_sec: Positive = 30
    test_timeout_sec: Positive = 300
    max_output_bytes: Annotated[Count, Field(ge=2, le=2**25)] = 10_000
    network_build: Annotated[bool, Operational] = False
    network_agent: bool = False
    network_tests: Annotated[bool, Operational] = False
    test_command: str | None = None
    keep_services: bool | None = None
    turn_discount: Annotated[float, Field(ge=0, le=1)] = 0.9
    oracle: bool = False

    def further_files(self, fields: Json) -> FurtherFiles:
        base = fields.get("tasks_base_path")
        tasks = {f"task {task.name}": task for task in Path(base).glob("*") if is_task(task)} if base else {}
        return FurtherFiles(super().further_files(fields).files | tasks)


class Task(BaseModel):
    task_name: Annotated[str, Field(pattern=r"^\w[^/\x00]*$")]
    task_path: Path | None = None
    responses_create_params: Json = Field(default_factory=dict)


class TerminalBench(Environment[Task]):
    config: TerminalConfig
    sandbox: Sandbox | None = None
    # Until the model has run a command, nothing that goes wrong is its doing.
    touched = False

    @classmethod
    @asynccontextmanager
    async def lifespan(cls, config: TerminalConfig) -> AsyncIterator[Any]:
        async with dev_node(config) as node:
            yield node

    async def setup(self) -> None:
        base, task = self.config.tasks_base_path, self.task
        if (path := base / task.task_name if base else task.task_path) is None:
            raise MeshError("invalid_task", "the row has only a task_name, so set tasks_base_path", status=422)
        self.folder = await asyncio.to_thread(read_task, path)
        await self._open()

    @tool
    async def bash(self, command: str) -> str:
        """Run a command in a bash shell, which keeps its folder and variables. Commands get no keyboard input."""
        if "\0" in command:
            raise ToolError("a command can't hold a zero byte")
        self.touched, seconds = True, self.config.command_timeout_sec
        try:
            outcome = await self._run(command, seconds)
        except MeshError as error:
            raise ToolError(error.message) if error.type == BROKEN else error from None
        status = f"killed after {seconds:g} s" if outcome.exit_code is None else f"exit status {outcome.exit_code}"
        ended = "; the shell has ended, and the next command gets a new one" if outcome.shell_ended else ""
        return f"{outcome.output.removesuffix(chr(10))}\n[{status}{ended}]".lstrip("\n")

    async def verify(self, response: Response) -> Verdict:
        if self.config.oracle:
            await self._solve()
        try:
            results = await self._test()
            if results.fault:  # A download may work the second time.
                results = await self._test()
        except MeshError as error:
            if not (error.type == BROKEN and self.touched):
                raise
            results = Results(output=error.message)
        if results.fault and (self.config.oracle or await self._fails_without_the_agent()):
            message = f"the tests of {self.task.task_name} gave no result: {results.fault}. {results.output[-500:]}"
            raise MeshError("tests_unusable", message)
        trajectory = _trajectory(self.task.responses_create_params.get("input"), response)
        return Verdict(
            reward=results.reward,
            resolved=results.reward >= 1,
            parser_results=results.details,
            tests_timed_out=results.timed_out,
            test_output=results.output[-self.config.max_output_bytes :],
            num_user_turns=sum(turn["type"] != "assistant" for turn in trajectory),
            num_assistant_turns=sum(turn["type"] == "assistant" for turn in trajectory),
            trajectory=trajectory,
            turn_discount=self.config.turn_discount,
        )

    async def close(self) -> None:
        if self.sandbox:
            await self.sandbox.close()

    async def _open(self) -> None:
        config, folder = self.config, self.folder
        online = config.network_agent and (folder.spec.network or not folder.is_harbor)
        spec = folder.spec.model_copy(update={"network": online, "network_build": config.network_build})
        sandbox = self.sandbox = Sandbox(self, config, self.shared)
        await sandbox.open(spec, folder.context)
        where = await self._run("pwd" if folder.is_harbor else "mkdir -p /logs /agent-logs; pwd", 60)
        if folder.files:
            await sandbox.upload(where.output.splitlines()[-1], folder.files)
        if check := folder.healthcheck:
            pause = check.get("interval_sec", 5)
            for _ in range(check.get("retries", 3) + int(check.get("start_period_sec", 0) / pause)):
                outcome = await sandbox.run(check["command"], shell="health", timeout=check.get("timeout_sec", 30))
                if outcome.exit_code == 0:
                    return
                await asyncio.sleep(pause)
            raise MeshError("sandbox_failed", f"{self.task.task_name} did not pass its healthcheck", retryable=True)

    async def _run(self, command: str, timeout: float) -> Outcome:
        assert self.sandbox
        shell = {"shell": "agent", "user": self.folder.user, "bashrc": not self.folder.is_harbor}
        return await self.sandbox.run(command, timeout=timeout, max_output_bytes=self.config.max_output_bytes, **shell)

    async def _solve(self) -> None:
        assert self.sandbox
        if not (solution := self.folder.solution).files:
            raise MeshError("invalid_task", f"{self.task.task_name} has no solution for the oracle", status=422)
        await make_folders(self.sandbox, "/solution")
        await self.sandbox.upload("/solution", solution.files)
        outcome = await self._run(solution.line(), solution.timeout or self.config.test_timeout_sec)
        if outcome.exit_code != 0:
            logger.warning("the solution of %s did not end well: %s", self.task.task_name, outcome.output[-500:])

    async def _test(self) -> Results:
        assert self.sandbox
        config, folder = self.config, self.folder
        if not folder.tests_in_same_shell:
            keep = folder.keep_services if config.keep_services is None else config.keep_services
            await self.sandbox.ask("/end_shell", shell="agent", keep_processes=keep)
        await self.sandbox.ask("/network", enabled=config.network_tests)
        timeout = folder.tests.timeout or config.test_timeout_sec
        return await run_tests(self.sandbox, folder, config.test_command, timeout)

    async def _fails_without_the_agent(self) -> bool:
        """An agent can break the tests as well as an outage can, and a task may be to mend them. This shows which."""
        await self.close()
        await self._open()
        if self.folder.solution.files:
            await self._solve()
        return (await self._test()).fault is not None


def _trajectory(prompt: Any, response: Response) -> list[Json]:
    said = as_items(prompt or [])
    turns: list[Json] = [{"type": "user_input", "content": "\n\n".join(text_of(item.get("content")) for item in said)}]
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
