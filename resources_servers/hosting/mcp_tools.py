"""Tools that MCP servers offer, through the official SDK."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client
from mcp.types import (
    CONNECTION_CLOSED,
    INVALID_PARAMS,
    INVALID_REQUEST,
    CallToolResult,
    ContentBlock,
    EmbeddedResource,
    ImageContent,
    ResourceLink,
    TextContent,
    TextResourceContents,
)

from ng_core.environment import Environment, McpServer, ToolError
from ng_core.jsontext import Json, dumps
from ng_core.pictures import Picture, bytes_in
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, did_you_mean, state_lost
from resources_servers.hosting.tools import SchemaTool

Result = TypeVar("Result")


class Connection:
    """Opens at its first use, and a shared one again after it was lost. The SDK wants one task to open and close it."""

    def __init__(self, name: str, server: McpServer) -> None:
        self._name = name
        self._server = server
        self._holder: asyncio.Task[None] | None = None

    async def use(self, work: Callable[[mcp.Client], Awaitable[Result]]) -> Result:
        if self._server.per_rollout and self._holder and self._holder.done():
            raise state_lost(f"this rollout's connection to the MCP server '{self._name}' was lost between two calls")
        if self._holder is None or self._holder.done():
            self._client = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(self._client))
        client = self._client
        holder = self._holder
        try:
            return await work(await asyncio.shield(client))
        except Exception as error:
            if isinstance(error, mcp.MCPError) and error.code == INVALID_PARAMS:
                raise ToolError(error.error.message) from None
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            # An error that the server has answered with leaves the connection usable.
            answered = getattr(error, "code", None) if type(error) is mcp.MCPError else None
            if lost := answered in (None, CONNECTION_CLOSED, INVALID_REQUEST):
                holder.cancel()
                self._holder = None if self._holder is holder else self._holder
            message = f"the MCP server '{self._name}' failed: {type(error).__name__}: {error}"
            raise MeshError(ErrorType.MCP_ERROR, message, retryable=lost) from None

    async def aclose(self) -> None:
        if self._holder:
            self._holder.cancel()
            await asyncio.wait([self._holder])

    async def _hold(self, opened: "asyncio.Future[mcp.Client]") -> None:
        server = self._server
        try:
            async with contextlib.AsyncExitStack() as stack:
                transport: Any
                if server.url:
                    headers = {name: value.get_secret_value() for name, value in server.headers.items()}
                    http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
                    transport = streamable_http_client(server.url, http_client=http, keep_open_on_network_error=True)
                else:
                    env = {name: value.get_secret_value() for name, value in server.env.items()}
                    command = sys.executable if server.command == "python" else server.command or ""
                    transport = mcp.StdioServerParameters(command=command, args=server.args, env=env, cwd=server.cwd)
                opened.set_result(await stack.enter_async_context(mcp.Client(transport)))
                await asyncio.Event().wait()
        except Exception as error:
            if not opened.done():
                opened.set_exception(error)


@contextlib.asynccontextmanager
async def tools_from(name: str, server: McpServer, timeout: float) -> AsyncIterator[list[SchemaTool]]:
    async def call(tool: str, environment: Environment[Any], arguments: Json) -> str | list[str | Picture]:
        connection = shared
        if server.per_rollout:
            connection = environment._connections.setdefault(name, Connection(name, server))
        result = await connection.use(lambda client: client.call_tool(tool, arguments))
        if not result.is_error and any(isinstance(part, ImageContent) for part in result.content):
            return [_text_or_picture(tool, part) for part in result.content]
        return _text(tool, result)

    async with contextlib.aclosing(Connection(name, server)) as shared:
        try:
            listed = {tool.name: tool for tool in await asyncio.wait_for(shared.use(_list_tools), timeout)}
        except (MeshError, ToolError, TimeoutError) as error:
            where = server.url or server.command
            raise UsageError(f"mcp_servers.{name} ({where}): {str(error) or 'no answer within the timeout'}") from None
        if missing := [tool for tool in server.tools or () if tool not in listed]:
            raise UsageError(f"mcp_servers.{name} has no tool '{missing[0]}'{did_you_mean(missing[0], listed)}")
        if server.per_rollout:
            await shared.aclose()
        chosen = (listed[tool] for tool in (listed if server.tools is None else server.tools))
        yield [SchemaTool(t.name, t.description or "", t.input_schema, partial(call, t.name)) for t in chosen]


async def _list_tools(client: mcp.Client) -> list[Any]:
    tools: list[Any] = []
    cursor = None
    while True:
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools


def _text(tool: str, result: CallToolResult) -> str:
    parts = [_text_of_part(tool, part) for part in result.content]
    text = "\n".join(parts) if parts or not result.structured_content else dumps(result.structured_content).decode()
    if result.is_error:
        raise ToolError(text)
    return text


def _text_or_picture(tool: str, part: ContentBlock) -> str | Picture:
    if isinstance(part, ImageContent):
        return Picture(bytes_in(f"data:;base64,{part.data}"))
    return _text_of_part(tool, part)


def _text_of_part(tool: str, part: ContentBlock) -> str:
    match part:
        case TextContent(text=text) | EmbeddedResource(resource=TextResourceContents(text=text)):
            return str(text)
        case ResourceLink(uri=uri):
            return str(uri)
    # Without it, the model would be scored on a result that it has not seen.
    message = f"the tool '{tool}' gave a result of type {part.type}, and only text and pictures reach the model"
    raise MeshError(ErrorType.MCP_ERROR, f"{message}; leave it out of its server's `tools`")
