"""The tools of an MCP server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from loguru import logger
from mcp import types
from pydantic_core import to_json

from worker.errors import ToolError
from worker.plugins.base import CallContext, Tool, ToolResult, ToolSpec
from worker.plugins.decorators import as_tool_name, unused_name
from worker.plugins.mcp.connection import McpConnection
from worker.plugins.remote import RemoteOptions, check_schema
from worker.plugins.sources import Plugin, Source
from worker.protocol import JsonObject


@asynccontextmanager
async def open_mcp(source: Source) -> AsyncIterator[Plugin]:
    """Connect to an MCP server. The plugin keeps the tools listed now, since jobs are routed by them."""
    options = RemoteOptions(source, *(("key", "header.NAME") if source.is_url else ("env.NAME", "cwd")))
    server = McpConnection(source, options)
    running = asyncio.create_task(server.run())
    try:
        # Shielded, since a cancelled future would tell the connection that it has been up.
        listed = await asyncio.shield(server.listed)
        yield Plugin(source, options.apply(_tools(source, server, listed)))
    finally:
        server.stop()
        await asyncio.wait([running])


@dataclass
class _McpTool:
    """One tool of an MCP server, which knows it as `own_name`."""

    spec: ToolSpec
    own_name: str
    server: McpConnection

    async def __call__(self, arguments: JsonObject, context: CallContext) -> str | ToolResult:
        result = await self.server.call(self.own_name, arguments, context.call_id)
        images = [] if result.is_error else [data for data in map(_image_in, result.content) if data]
        text = "\n".join(_as_text(block) for block in result.content if not (images and _image_in(block)))
        if not text and result.structured_content is not None:
            text = to_json(result.structured_content).decode()
        if result.is_error:
            raise ToolError(text)
        return ToolResult(text, images) if images else text or "Done."


def _tools(source: Source, server: McpConnection, listed: list[types.Tool]) -> list[Tool]:
    tools: dict[str, Tool] = {}
    for tool in listed:
        hints = tool.annotations
        try:
            spec = ToolSpec(
                name=unused_name(as_tool_name(tool.name), tools.__contains__),
                description=(tool.description or tool.title or "").strip(),
                parameters=tool.input_schema,
                idempotent=bool(hints and (hints.idempotent_hint or hints.read_only_hint)),
            )
            check_schema(spec.parameters)
        except ValueError:
            logger.warning("The plugin {} leaves out {}: its schema cannot be used", source.name, tool.name)
        else:
            tools[spec.name] = _McpTool(spec, tool.name, server)
    return list(tools.values())


def _image_in(content: types.ContentBlock) -> str | None:
    """The block's image in base64, if it is one."""
    match content:
        case types.ImageContent(data=data):
            return data
        case types.EmbeddedResource(resource=types.BlobResourceContents(blob=data, mime_type=str(kind))):
            return data if kind.startswith("image/") else None
    return None


def _as_text(content: types.ContentBlock) -> str:
    match content:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return text
        case types.ResourceLink():
            return f"[{content.name}: {content.uri}]"
    return f"[{content.type}, which cannot be shown as text]"
