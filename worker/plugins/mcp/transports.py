"""The three ways to an MCP server: stdio, streamable HTTP, and the older HTTP with server-sent events."""

import ssl
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cache
from typing import Any

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from worker.plugins.mcp.server import Server

SOCKET_TIMEOUT = 10.0
MAX_MESSAGE_BYTES = 32 * 2**20
"""Above the SDK's own limit on an event, which a screenshot or a long list of tools can pass."""
WRONG_TRANSPORT = (400, 404, 405, 406)
"""What a server answers to the first request of the transport that it does not speak."""


class Rejected(OAuthError):
    """A message was answered with an HTTP error.

    The SDK hides the status of such an answer. Errors of this base class alone reach the caller unchanged.
    """

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status


@cache
def _tls_context() -> ssl.SSLContext:
    """One for all connections: each call as a user makes a connection, and loading certificates is slow."""
    return httpx2.create_ssl_context()


class Transport:
    """One attempt to connect. `on_closed` is called when a server that holds a stream open has ended it.

    `is_legacy` is for the oldest servers: it means SSE over HTTP, and no probe for the protocol's version.
    """

    def __init__(self, server: Server, *, is_legacy: bool, on_closed: Callable[[], None]) -> None:
        self.is_legacy = is_legacy
        self.is_connected = False
        """Set by the owner once the handshake is over. Until then the SDK has to see each error itself."""
        self.status: int | None = None
        """The status of the handshake's last answer, if that was an error."""
        self._server = server
        self._on_closed = on_closed

    def open(self) -> AbstractAsyncContextManager[Any]:
        """The streams that the SDK's client reads and writes."""
        server = self._server
        if server.command:
            command, *arguments = server.command
            started = StdioServerParameters(
                command=command, args=arguments, env={**server.env}, cwd=server.cwd
            )
            return self._watched(stdio_client(started, errlog=sys.__stderr__ or sys.stderr))
        if self.is_legacy:
            return self._watched(
                sse_client(server.url, httpx_client_factory=self._http, max_sse_event_size=MAX_MESSAGE_BYTES)
            )
        return self._streamable()

    @asynccontextmanager
    async def _streamable(self) -> AsyncIterator[Any]:
        async with (
            self._http() as http,
            streamable_http_client(
                self._server.url,
                http_client=http,
                keep_open_on_network_error=True,
                max_sse_event_size=MAX_MESSAGE_BYTES,
            ) as streams,
        ):
            yield streams

    def _http(
        self, headers: object = None, timeout: object = None, auth: object = None
    ) -> httpx2.AsyncClient:
        """An HTTP client, in place of one with the SDK's defaults. The SDK keeps redirects in the origin."""
        return httpx2.AsyncClient(
            headers=self._server.headers,
            timeout=httpx2.Timeout(None, connect=SOCKET_TIMEOUT),
            limits=httpx2.Limits(max_connections=None),
            verify=_tls_context(),
            event_hooks={"response": [self._check]},
        )

    async def _check(self, response: httpx2.Response) -> None:
        status, is_message = response.status_code, response.request.method == "POST"
        if not self.is_connected and (is_message or self.is_legacy):
            self.status = status if status >= 400 else None
        if status < 400 or not is_message:
            return
        # The SDK makes sense of an error in JSON and of a lost session, but only over streamable HTTP.
        is_understood = status == 404 or "json" in response.headers.get("Content-Type", "")
        if self.is_legacy or (self.is_connected and (status in (401, 403) or not is_understood)):
            raise Rejected(status)

    @asynccontextmanager
    async def _watched(self, streams: AbstractAsyncContextManager[Any]) -> AsyncIterator[Any]:
        """Watch a server's output, so that its death is known before a call is lost to it."""
        inlet, outlet = anyio.create_memory_object_stream[Any]()

        async def relay(output: Any) -> None:
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in output:
                    await inlet.send(message)
            self._on_closed()
            inlet.close()

        with inlet, outlet:
            async with streams as (output, input), anyio.create_task_group() as group:
                group.start_soon(relay, output)
                yield outlet, input
                group.cancel_scope.cancel()
