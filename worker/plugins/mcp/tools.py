"""The tools of an MCP server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass

from mcp import types

from worker.errors import ToolError
from worker.plugins.base import CallContext, Question, ToolResult, ToolSpec
from worker.plugins.decorators import as_tool_name, unused_name
from worker.plugins.mcp.connection import CannotConnect, McpConnection, StateRejected, connect
from worker.plugins.mcp.listing import BAD_SCHEMA
from worker.plugins.mcp.questions import Exchange
from worker.plugins.mcp.results import read_result
from worker.plugins.mcp.server import read_server
from worker.plugins.remote import RemoteOptions, check_schema
from worker.plugins.sources import Plugin, Source
from worker.protocol import JsonObject

MAX_INSTRUCTION_CHARS = 4096
POLL_SECONDS = 0.1
"""The wait before a call goes back to a server that wants it again, but asks nothing."""


@asynccontextmanager
async def open_mcp(source: Source) -> AsyncIterator[Plugin]:
    """Connect to an MCP server. The plugin keeps the tools listed now, since jobs are routed by them."""
    server, options = read_server(source)
    if server is None:
        yield Plugin(source, [])
        return
    async with AsyncExitStack() as stack:
        try:
            connection = await stack.enter_async_context(connect(server))
        except CannotConnect as error:
            raise source.unusable(f"its MCP server cannot be used: {error}. {error.remedy}") from None
        instructions = connection.listing.instructions.strip()[:MAX_INSTRUCTION_CHARS]
        yield Plugin(source, options.apply(_tools(connection, options)), instructions=instructions)


@dataclass
class _McpTool:
    """One tool of an MCP server, which knows it as `own_name`."""

    spec: ToolSpec
    own_name: str
    is_read_only: bool
    shared: McpConnection
    """The connection that has the operator's credentials."""

    async def __call__(self, arguments: JsonObject, context: CallContext) -> str | ToolResult | Question:
        exchange = Exchange.resume(context)
        if question := exchange.question():
            return question
        server = self.shared.server
        # A session, its cookies and its streams all belong to whoever opened it, so a user's is never shared.
        opening = (
            connect(server.for_user(context.secrets)) if server.user_headers else nullcontext(self.shared)
        )
        try:
            async with opening as connection:
                return await self._converse(connection, exchange, arguments, context)
        except CannotConnect as error:
            raise ToolError(f"The call was not made, as the tool's server cannot be used: {error}.") from None

    async def _converse(
        self, connection: McpConnection, exchange: Exchange, arguments: JsonObject, context: CallContext
    ) -> str | ToolResult | Question:
        """Call the server until it gives a result, or asks something that the user has not answered."""
        may_start_over = exchange.request_state is not None
        while True:
            try:
                result = await connection.call(self.own_name, arguments, context, exchange)
            except StateRejected:
                if not may_start_over:
                    raise
                may_start_over = False
                exchange.start_over()
                continue
            if isinstance(result, types.CallToolResult):
                return read_result(result, context)
            exchange.take(result)
            if question := exchange.question():
                return question
            if not result.input_requests:
                await asyncio.sleep(POLL_SECONDS)


def _tools(connection: McpConnection, options: RemoteOptions) -> list[_McpTool]:
    server, listing = connection.server, connection.listing
    for name, reason in listing.left_out.items():
        if server.offers(name):
            options.leave_out(name, reason)
    # A command runs with the worker's own rights. A URL's server may be anyone's, and its hints wrong.
    trusts_hints = options.switch("trust_hints", default=bool(server.command))
    # A name that needs no change is kept, even where another tool's would change to the same.
    kept = {name for name in listing.tools if name == as_tool_name(name)}
    taken, tools = set(kept), []
    for tool in (tool for tool in listing.tools.values() if server.offers(tool.name)):
        name = tool.name if tool.name in kept else unused_name(as_tool_name(tool.name), taken.__contains__)
        taken.add(name)
        hints = (tool.annotations if trusts_hints else None) or types.ToolAnnotations()
        try:
            spec = ToolSpec(
                name=name,
                description=(tool.description or tool.title or "").strip(),
                parameters=tool.input_schema,
                idempotent=bool(hints.idempotent_hint or hints.read_only_hint),
            )
            check_schema(spec.parameters)
        except ValueError:
            options.leave_out(name, BAD_SCHEMA)
        else:
            tools.append(_McpTool(spec, tool.name, bool(hints.read_only_hint), connection))
    return tools
