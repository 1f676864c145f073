"""Run a harness, which is a command-line agent, in a task's sandbox, with the model as all that it can call."""

import asyncio
import contextlib
import shlex

from ng_core.background import alongside
from ng_core.protocol.body import ErrorDetail
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError
from ng_core.protocol.harness import HarnessExit, HarnessOrder, OpenedHarness
from resources_servers.hosting.model_relay import ModelRelay
from resources_servers.hosting.sandbox_client import Sandbox
from resources_servers.hosting.sandbox_wire import HARNESSES, OWN_FOLDER, Outcome

_SHELL = "harness"
_HOME = f"{OWN_FOLDER}/home"
_INSTRUCTION = "instruction.md"
# Only the agent knows for how long the model was paused, so it keeps the deadline.
_NO_DEADLINE = 10**7
# An image may name a proxy, which could not reach the relay.
_NO_PROXY = 'no_proxy="127.0.0.1,${no_proxy-$NO_PROXY}" NO_PROXY="127.0.0.1,${NO_PROXY-$no_proxy}"'


class HarnessHost:
    """An environment with this base can be played by `command_agent`."""

    async def open_harness(self) -> OpenedHarness:
        raise NotImplementedError

    async def run_harness(self, order: HarnessOrder) -> HarnessExit:
        raise NotImplementedError

    async def stop_harness(self) -> None:
        raise NotImplementedError


class Harness:
    def __init__(self, sandbox: Sandbox, user: str | None, max_output_bytes: int, *, bashrc: bool) -> None:
        self._sandbox = sandbox
        self._options = {"shell": _SHELL, "user": user, "bashrc": bashrc, "max_output_bytes": max_output_bytes}
        self._relay = ModelRelay(sandbox)
        self._address = ""

    async def open(self) -> None:
        made = await self._sandbox.run(f"mkdir -p -m 777 {_HOME}", shell="root", user="0", timeout=300)
        if made.exit_code != 0:
            raise MeshError(ErrorType.SANDBOX_FAILED, f"can't make {_HOME}: {made.output}")
        self._address = await self._relay.open()

    async def run(self, order: HarnessOrder) -> HarnessExit:
        relay = self._relay
        async with contextlib.aclosing(relay):
            await self._sandbox.upload(OWN_FOLDER, {_INSTRUCTION: order.instruction.encode(errors="replace")})
            with alongside(relay.serve(order.model_url), self._stop_at_a_fault()):
                outcome = await self._run_command(order)
                if outcome.exit_code is None or outcome.shell_ended:
                    relay.freeze()
                await relay.finish_calls()
        fault = ErrorDetail.model_validate(relay.fault.result().to_json()) if relay.fault.done() else None
        return HarnessExit(exit_code=outcome.exit_code, output=outcome.output, replies=relay.replies, fault=fault)

    async def stop(self) -> None:
        self._relay.freeze()
        await self._sandbox.ask("/interrupt", shell=_SHELL)

    async def _stop_at_a_fault(self) -> None:
        await asyncio.shield(self._relay.fault)
        with contextlib.suppress(MeshError):  # The command's own call fails too.
            await self.stop()

    async def _run_command(self, order: HarnessOrder) -> Outcome:
        variables = {
            "OPENAI_BASE_URL": f"{self._address}/v1",
            "ANTHROPIC_BASE_URL": self._address,
            # Clients refuse to start without a key.
            "OPENAI_API_KEY": "unused",
            "ANTHROPIC_API_KEY": "unused",
            "HARNESSES": HARNESSES,
            "HARNESS_HOME": _HOME,
            "TASK_FILE": f"{OWN_FOLDER}/{_INSTRUCTION}",
        } | order.variables
        assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        line = f"{_NO_PROXY} {assignments} bash -c {shlex.quote(order.command)} < {OWN_FOLDER}/{_INSTRUCTION}"
        try:
            return await self._sandbox.run(line, timeout=_NO_DEADLINE, **self._options)
        except MeshError as error:
            if error.type != ErrorType.SANDBOX_BROKEN:
                raise
            return Outcome(output=error.message, exit_code=None)
