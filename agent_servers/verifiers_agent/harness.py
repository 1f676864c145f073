"""verifiers' `null` harness, with its loop run in this process.

The original downloads its packages when it first runs, and starts a new Python for each turn.
"""

from argparse import Namespace
from contextlib import AsyncExitStack
from types import ModuleType
from typing import Any

import httpx
from openai import AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import ProgramResult

from agent_servers.verifiers_agent.confinement import TLS

# verifiers finds a plugin's class here.
__all__ = ["InProcessHarness"]

# Its modules work only when they are joined into this one script.
_program = ModuleType("verifiers_chat_program")
exec(CHAT_PROGRAM_SOURCE, vars(_program))


class InProcessHarness(NullHarness):  # type: ignore[misc]
    async def setup(self, runtime: Any) -> None:
        """There is nothing to install."""

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        arguments = Namespace(
            api_key=secret, tool_interception_url=tool_interception_url, bash=False, edit=False, search=False
        )
        try:
            async with AsyncExitStack() as stack:
                http = await stack.enter_async_context(httpx.AsyncClient(timeout=None, verify=TLS, trust_env=False))
                client = AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None, http_client=http)
                tools, dispatch, connections = await _program.connect_mcp({"mcpServers": servers}, stack)
                compactor = _program.Compactor(client, ctx.model, tools, enabled=False, threshold=None)
                await _program.run_chat_loop(arguments, compactor, self._messages(data), dispatch, connections, http)
        except (Exception, SystemExit) as error:
            # As for the original, verifiers decides whether this was a fault, or its own way to stop an episode.
            return ProgramResult(exit_code=1, stdout="", stderr=f"{type(error).__name__}: {error}")
        return ProgramResult(exit_code=0, stdout="", stderr="")

    def _messages(self, data: Any) -> list[dict[str, Any]]:
        system_prompt, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        if prompt and isinstance(prompt, str):
            return [*messages, {"role": "user", "content": prompt}]
        return [*messages, *map(message_to_wire, prompt or ())]
