"""Scores a Python program 1 if it passes every test. It runs in a sandbox, and the expected outputs stay here."""

import asyncio
import json
import math
import os
import textwrap
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BaseModel, BeforeValidator, Field, model_validator

from ng_core import Environment, Response, Verdict
from ng_core.config.schema import Count, Operational, Positive
from ng_core.protocol.errors import MeshError
from resources_servers.comp_coding.matching import code_in, same_text, same_value
from resources_servers.grading.answers import from_json_text
from resources_servers.hosting.sandbox_client import Sandbox, SandboxedConfig, dev_node
from resources_servers.hosting.sandbox_wire import BROKEN, Spec

# The limit is on CPU time, which a busy machine does not use up. The clock only stops a program that sleeps.
_CLOCK_FACTOR, _CLOCK_SLACK = 5, 5
_OUT_OF_CPU = 128 + 24


class CodingConfig(SandboxedConfig):
    num_processes: Annotated[Count, Operational] = Field(default_factory=lambda: 2 * (os.cpu_count() or 1))
    unit_test_timeout_secs: Positive = 10
    memory_mb: Count | None = None
    image: str | None = None
    # NeMo Gym's switch. Each result says why it failed anyway.
    debug: Annotated[bool, Operational] = False


class UnitTests(BaseModel):
    inputs: list[Any] = Field(min_length=1)
    outputs: list[Any]
    fn_name: Annotated[str, Field(pattern=r"^\w*$")] | None = None

    @model_validator(mode="after")
    def _in_one_form(self) -> "UnitTests":
        if len(self.inputs) != len(self.outputs):
            raise ValueError("inputs and outputs must be equally many")
        if not self.fn_name:
            self.inputs, self.outputs = ([_as_text(case) for case in cases] for cases in (self.inputs, self.outputs))
        elif all(isinstance(case, str) for case in self.inputs):  # JSON text, with an argument on each line.
            self.inputs = [[json.loads(line) for line in case.split("\n") if line.strip()] for case in self.inputs]
            self.outputs = list(map(from_json_text, self.outputs))
        elif not all(isinstance(case, list) for case in self.inputs):
            raise ValueError("each input of a function must be a list of its arguments")
        return self


def _as_text(case: Any) -> str:
    return "\n".join(map(str, case)) + "\n" if isinstance(case, list) else str(case)


class Task(BaseModel):
    unit_tests: Annotated[UnitTests, BeforeValidator(from_json_text)] = Field(
        validation_alias=AliasChoices(AliasPath("verifier_metadata", "unit_tests"), "unit_tests")
    )


class CompCoding(Environment[Task]):
    stateless = True

    config: CodingConfig

    @classmethod
    @asynccontextmanager
    async def lifespan(cls, config: CodingConfig) -> AsyncIterator[Any]:
        async with dev_node(config) as node:
            yield node, asyncio.Semaphore(config.num_processes)

    async def verify(self, response: Response) -> Verdict:
        if not (code := code_in(response.final_text)):
            return Verdict(reward=0, extracted_model_code=None, result=[], reason="no code block")
        node, slots = self.shared
        async with slots:
            sandbox = Sandbox(self, self.config, node)
            try:
                await self._prepare(sandbox, code)
                passed, reason = await self._run_tests(sandbox)
            finally:
                await asyncio.shield(sandbox.close())
        result = [True] * passed + [False] * bool(reason)
        return Verdict(reward=float(not reason), extracted_model_code=code, result=result, reason=reason)

    async def _prepare(self, sandbox: Sandbox, code: str) -> None:
        tests, config = self.task.unit_tests, self.config
        one_thread = {"OMP_NUM_THREADS": "1"}
        await sandbox.open(
            Spec(name="coding", image=config.image, workdir="/app", memory_mb=config.memory_mb, environment=one_thread)
        )
        if (probe := await sandbox.run("python3 -c pass", timeout=120)).exit_code != 0:
            raise MeshError("no_sandbox", f"python3 does not run in the sandbox: {probe.output.strip()}")
        texts = {f"{n}.in": json.dumps(case) if tests.fn_name else case for n, case in enumerate(tests.inputs)}
        texts |= {"solution.py": textwrap.dedent(code), "run.py": Path(__file__).with_name("in_sandbox.py").read_text()}
        await sandbox.upload("/app", {name: text.encode(errors="replace") for name, text in texts.items()})

    async def _run_tests(self, sandbox: Sandbox) -> tuple[int, str | None]:
        """How many pass before the first that does not, and why that one does not."""
        tests, seconds = self.task.unit_tests, self.config.unit_test_timeout_secs
        start = f"ulimit -t {math.ceil(seconds) + 1}; ulimit -S -t {math.ceil(seconds)} -s 262144; exec python3 run.py"
        clock = _CLOCK_FACTOR * seconds + _CLOCK_SLACK
        # APPS puts each of a function's results in a list of one.
        wrapped = all(isinstance(output, list) and len(output) == 1 for output in tests.outputs)
        for number, expected in enumerate(tests.outputs):
            command = f"{{ ({start} {tests.fn_name or ''}) <{number}.in; }} 2>/dev/null"
            room = min(2**25, 2**16 + 4 * len(json.dumps(expected)))
            try:
                outcome = await sandbox.run(command, timeout=clock, max_output_bytes=room)
                if outcome.crowded:
                    outcome = await sandbox.run(command, timeout=clock, max_output_bytes=room, admission="alone")
            except MeshError as error:
                if error.type != BROKEN:
                    raise
                return number, error.message
            if outcome.exit_code != 0:
                return number, "time limit" if outcome.exit_code in (None, _OUT_OF_CPU) else "runtime error"
            forms = [expected, *expected] if wrapped else [expected]
            if not any((same_value if tests.fn_name else same_text)(outcome.output, form) for form in forms):
                return number, "wrong answer"
        return len(tests.outputs), None
