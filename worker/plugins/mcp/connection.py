"""A connection to an MCP server, over stdio or streamable HTTP."""

import asyncio
import shlex
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from loguru import logger
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from yarl import URL

from worker._util.background import Background
from worker._util.backoff import jittered_delays
from worker.errors import ToolError
from worker.net.endpoint import Endpoint
from worker.plugins.remote import RemoteOptions
from worker.plugins.sources import Source
from worker.protocol import JsonObject

CONNECT_TIMEOUT = 60.0
"""Long, because a command such as `npx` may have to download the server first."""
PROBE_TIMEOUT = 60.0
RECONNECT_TIMEOUT = 10.0
"""How long a call waits for a server that is down."""
SETTLE_TIMEOUT = 3.0
"""How long a connection that was given up stays open for the calls that are still on it."""
MAX_PAGES = 100
CALL_ID = "chat-worker/call-id"


class McpConnection:
    """A connection to one MCP server, which is made again whenever it breaks.

    One task, `run`, opens and closes it, as the SDK's cancel scopes demand.
    """

    def __init__(self, source: Source, options: RemoteOptions) -> None:
        self.listed = asyncio.Future[list[types.Tool]]()
        """The server's tools, or a `ConfigError` if the first connection fails."""
        self._source = source
        self._options = options
        self._client: Client | None = None
        self._is_up = asyncio.Event()
        self._needs_probe = asyncio.Event()
        self._calls = Background()
        self._lifetime = anyio.CancelScope()
        self._headers: dict[str, str] = {}
        if not source.is_url:
            try:
                self._command = shlex.split(source.target, posix=sys.platform != "win32")
            except ValueError:
                raise source.error("its command has a quote that is not closed.") from None
        else:
            key, headers = source.options.get("key"), options.family("header")
            endpoint = Endpoint(source.target, name=f"plugin {source.name}", key=key, headers=headers)
            self._headers = endpoint.headers

    def stop(self) -> None:
        self._lifetime.cancel()

    async def run(self) -> None:
        """Keep the connection up until `stop`. Only a failure of the first connection ends this sooner."""
        name, clock = self._source.name, asyncio.get_running_loop().time
        delays = jittered_delays(0.1, RECONNECT_TIMEOUT / 2)
        with self._lifetime:
            while True:
                began, reason = clock(), "it closed the connection"
                try:
                    await self._serve()
                except Exception as error:
                    reason = _reason(error)
                    if not self.listed.done():
                        problem = f"its MCP server cannot be used: {reason}."
                        self.listed.set_exception(self._source.error(problem))
                        return
                if clock() - began > RECONNECT_TIMEOUT:
                    delays = jittered_delays(0.1, RECONNECT_TIMEOUT / 2)
                logger.warning("Connecting to the MCP server {} again: {}", name, reason)
                await asyncio.sleep(next(delays))

    async def call(self, name: str, arguments: JsonObject, call_id: str) -> types.CallToolResult:
        """Call a tool. The call is sent again only when it is certain that the server did not take it."""
        deadline = asyncio.get_running_loop().time() + RECONNECT_TIMEOUT
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    while (client := self._client) is None:
                        await self._is_up.wait()
            except TimeoutError:
                raise ToolError("The tool's server is down, so the call was not made.") from None
            try:
                meta: Any = {CALL_ID: call_id}
                return await self._calls.start(client.call_tool(name, arguments, meta=meta))
            except SessionNotFoundError:
                self._drop(client)
            except ConnectionClosedError as error:
                if not _was_never_sent(error.__cause__):
                    self._needs_probe.set()
                    raise ToolError("The tool's server broke off. The call may have taken effect.") from None
                self._drop(client)
            except MCPError as error:
                self._needs_probe.set()
                raise ToolError(error.message) from None
            except asyncio.CancelledError:
                self._needs_probe.set()  # It may be a timeout, from a server that hangs.
                raise

    async def _serve(self) -> None:
        """Make one connection, and hold it until it is of no more use."""
        with anyio.fail_after(CONNECT_TIMEOUT) as connecting:
            transport = self._over_http() if self._source.is_url else self._over_stdio()
            # A result that fails its own schema is still better than none, once the call has had its effect.
            async with Client(transport, cache=None, validate_tool_results=False) as client:
                tools = await _list_tools(client)
                connecting.deadline = float("inf")
                if not self.listed.done():
                    self.listed.set_result(tools)
                self._client = client
                self._is_up.set()
                try:
                    await self._watch(client)
                finally:
                    self._drop(client)
                    # Closing now would hide from each call whether the server took it.
                    await self._calls.wait(SETTLE_TIMEOUT)

    async def _watch(self, client: Client) -> None:
        """Probe the server after each call that failed. Returns once the connection has been dropped."""
        while await self._needs_probe.wait() and self._client is client:
            self._needs_probe.clear()
            with anyio.fail_after(PROBE_TIMEOUT):
                await client.list_tools()  # Not every version of the protocol has a ping.

    def _drop(self, client: Client | None) -> None:
        if self._client is client:
            self._client = None
            self._is_up.clear()
            self._needs_probe.set()

    @asynccontextmanager
    async def _over_http(self) -> AsyncIterator[Any]:
        url = str(URL(self._source.target).with_user(None))
        timeout = httpx2.Timeout(None, connect=RECONNECT_TIMEOUT)
        limits = httpx2.Limits(max_connections=None)
        async with (
            httpx2.AsyncClient(headers=self._headers, timeout=timeout, limits=limits) as http,
            streamable_http_client(url, http_client=http, keep_open_on_network_error=True) as streams,
        ):
            yield streams

    @asynccontextmanager
    async def _over_stdio(self) -> AsyncIterator[Any]:
        """Start the server and watch its output, so that its death is known before a call is lost to it."""
        command, *arguments = self._command
        env, cwd = self._options.family("env"), self._source.options.get("cwd")
        parameters = StdioServerParameters(command=command, args=arguments, env=env, cwd=cwd)
        inlet, outlet = anyio.create_memory_object_stream[Any]()

        async def relay(output: Any) -> None:
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in output:
                    await inlet.send(message)
            self._drop(self._client)
            inlet.close()

        with inlet, outlet:
            async with (
                stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr) as (output, input),
                anyio.create_task_group() as group,
            ):
                group.start_soon(relay, output)
                yield outlet, input
                group.cancel_scope.cancel()


def _was_never_sent(cause: BaseException | None) -> bool:
    """Whether a call failed before it left. A failed GET was resuming a call that the server has taken."""
    return isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout) and cause.request.method == "POST"


async def _list_tools(client: Client) -> list[types.Tool]:
    tools, cursor = [], None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            break
    return tools


def _reason(error: BaseException) -> str:
    """Why a connection failed, without the text of an HTTP error, which quotes the URL."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, httpx2.RequestError) or isinstance(error.__cause__, httpx2.RequestError):
        return "it cannot be reached"
    if isinstance(error, OSError):
        return f"it cannot be started ({error.strerror})"
    return " ".join(error.message.split())[:200] if isinstance(error, MCPError) else type(error).__name__
