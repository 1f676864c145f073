"""verifiers' `null` harness, with its loop run in this process.

The original downloads its packages when it first runs, and starts a new Python for each turn.
"""

from argparse import Namespace
from contextlib import AsyncExitStack
from typing import Any

import httpx
from openai import AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.harnesses.utils import compaction, core, mcp
from verifiers.v1.runtimes import ProgramResult

from agent_servers.verifiers_agent.confinement import TLS

# verifiers finds a plugin's class here.
__all__ = ["InProcessHarness"]

# The loop is written to be pasted into one script together with these modules, so it does not import them.
for _module in (mcp, compaction):
    for _name, _value in vars(_module).items():
        vars(core).setdefault(_name, _value)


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
                tools, dispatch, connections = await mcp.connect_mcp({"mcpServers": servers}, stack)
                compactor = compaction.Compactor(client, ctx.model, tools, enabled=False, threshold=None)
                await core.run_chat_loop(arguments, compactor, self._messages(data), dispatch, connections, http)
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
