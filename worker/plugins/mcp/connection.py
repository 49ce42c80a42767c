"""A connection to an MCP server, which is made again whenever it breaks."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import httpx2
from loguru import logger
from mcp import Client, types
from mcp.client import MCPMessage, SendNext
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from pydantic import ValidationError

from worker._util.background import Background
from worker._util.backoff import jittered_delays
from worker.errors import ToolError
from worker.plugins.base import CallContext
from worker.plugins.mcp.listing import Listing
from worker.plugins.mcp.questions import Exchange
from worker.plugins.mcp.server import Server
from worker.plugins.mcp.transports import WRONG_TRANSPORT, Rejected, Transport
from worker.protocol import JsonObject

CONNECT_TIMEOUT = 60.0
"""Long, because a command such as `npx` may have to download the server first."""
PROBE_TIMEOUT = 60.0
RECONNECT_TIMEOUT = 10.0
"""How long a call waits for a server that is down."""
SETTLE_TIMEOUT = 3.0
"""How long a connection that was given up stays open for the calls that are still on it."""
CALL_ID = "chat-worker/call-id"
_MAY_HAVE_RUN = "The call may have taken effect."


class CannotConnect(Exception):
    """A connection could not be made. The message holds no address or credential."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy
        """A sentence for the operator."""


class StateRejected(ToolError):
    """The server did not run a call, as the state of its question is too old or not its own."""

    default_message = "The tool's server has forgotten its question, so the call was not made."


@asynccontextmanager
async def connect(server: Server) -> AsyncIterator["McpConnection"]:
    """Hold a connection. Raises `CannotConnect` if the first attempt fails. Any task may close it."""
    connection = McpConnection(server)
    running = asyncio.create_task(connection.run())
    try:
        # Shielded, since a cancelled future would tell the connection that it has been up.
        if failure := await asyncio.shield(connection.first_failure):
            raise failure
        yield connection
    finally:
        connection.stop()
        await asyncio.wait([running])


class McpConnection:
    """A connection to one MCP server.

    One task, `run`, opens and closes it, as the SDK's cancel scopes demand.
    """

    def __init__(self, server: Server) -> None:
        self.server = server
        self.listing = Listing()
        self.first_failure = asyncio.Future[CannotConnect | None]()
        """Done once the first attempt to connect is over."""
        self._is_legacy = server.prefers_sse
        self._client: Client | None = None
        self._is_up = asyncio.Event()
        self._needs_probe = asyncio.Event()
        self._calls = Background()
        self._lifetime = anyio.CancelScope()

    def stop(self) -> None:
        self._lifetime.cancel()

    async def run(self) -> None:
        """Keep the connection up until `stop`. Only a failure of the first connection ends this sooner."""
        clock = asyncio.get_running_loop().time
        delays = jittered_delays(0.1, RECONNECT_TIMEOUT / 2)
        with self._lifetime:
            while True:
                began, reason = clock(), "it closed the connection"
                try:
                    await self._serve_either_way()
                except CannotConnect as failure:
                    reason = str(failure)
                    if not self.first_failure.done():
                        self.first_failure.set_result(failure)
                        return
                if clock() - began > RECONNECT_TIMEOUT:
                    delays = jittered_delays(0.1, RECONNECT_TIMEOUT / 2)
                logger.warning("Connecting to the MCP server {} again: {}", self.server.name, reason)
                await asyncio.sleep(next(delays))

    async def call(
        self, name: str, arguments: JsonObject, context: CallContext, exchange: Exchange
    ) -> types.CallToolResult | types.InputRequiredResult:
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
                return await self._calls.start(_call_tool(client, name, arguments, context, exchange))
            except SessionNotFoundError:
                self._drop(client)
            except Rejected as error:
                if error.status != 404:  # Over SSE, that is a session which the server has forgotten.
                    outcome = "The call was not made." if error.status < 500 else _MAY_HAVE_RUN
                    self._needs_probe.set()
                    raise ToolError(f"The tool's server answered HTTP {error.status}. {outcome}") from None
                self._drop(client)
            except ConnectionClosedError as error:
                if not _was_never_sent(error.__cause__):
                    self._needs_probe.set()
                    raise ToolError(f"The tool's server broke off. {_MAY_HAVE_RUN}") from None
                self._drop(client)
            except MCPError as error:
                if error.data == {"reason": "invalid_request_state"}:
                    raise StateRejected from None
                self._needs_probe.set()
                raise ToolError(error.message) from None
            except ValidationError:
                raise ToolError(
                    f"The tool's server gave a result that is not valid. {_MAY_HAVE_RUN}"
                ) from None
            except asyncio.CancelledError:
                self._needs_probe.set()  # It may be a timeout, from a server that hangs.
                raise

    async def _serve_either_way(self) -> None:
        """Serve in the way that last worked, or in the other if the server is of another age than that."""
        failures = []
        for is_legacy in (self._is_legacy, not self._is_legacy):
            transport = Transport(
                self.server, is_legacy=is_legacy, on_closed=lambda: self._drop(self._client)
            )
            try:
                return await self._serve(transport)
            except Exception as error:
                cause = _first_cause(error)
                failures.append(_diagnose(cause, transport.status, self.server))
            # A server on an early SDK exits at a method that it does not know, such as the probe.
            has_exited = self.server.command and isinstance(cause, ConnectionClosedError)
            if not (transport.status in WRONG_TRANSPORT or (has_exited and not self.first_failure.done())):
                break
        raise failures[-1 if transport.status in (401, 403) else 0]

    async def _serve(self, transport: Transport) -> None:
        """Make one connection, and hold it until it is of no more use."""
        listing = Listing()
        version: dict[str, Any] = {"mode": "legacy"} if transport.is_legacy else {}
        with anyio.fail_after(CONNECT_TIMEOUT) as connecting:
            async with Client(
                transport.open(),
                cache=None,
                # A result that fails its own schema is better than none, once the call has had its effect.
                validate_tool_results=False,
                elicitation_callback=_refuse_to_wait,
                elicitation_capabilities=types.ElicitationCapability(form=types.FormElicitationCapability()),
                middleware=[partial(_adapt, listing)],
                **version,
            ) as client:
                await listing.read(client)
                connecting.deadline = float("inf")
                transport.is_connected, self._is_legacy = True, transport.is_legacy
                if not self.first_failure.done():
                    self.listing = listing
                    self.first_failure.set_result(None)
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


async def _call_tool(
    client: Client, name: str, arguments: JsonObject, context: CallContext, exchange: Exchange
) -> types.CallToolResult | types.InputRequiredResult:
    async def report(progress: float, total: float | None, message: str | None) -> None:
        fraction = progress / total if total else None
        context.progress(message or "", min(fraction, 1) if fraction is not None and fraction >= 0 else None)

    async def send() -> types.CallToolResult | types.InputRequiredResult:
        meta: Any = {CALL_ID: context.call_id}
        return await client.session.call_tool(
            name,
            arguments,
            progress_callback=report,
            input_responses=exchange.responses(),
            request_state=exchange.request_state,
            meta=meta,
            allow_input_required=True,
        )

    try:
        return await send()
    except MCPError as error:
        if error.code != types.HEADER_MISMATCH:
            raise
    await Listing().read(client)  # The tool now wants other arguments repeated in headers, and has not run.
    return await send()


async def _adapt(listing: Listing, message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
    """A middleware for what the SDK's client has no setting for."""
    if message.method == "initialize":
        # Under the protocol that has this handshake, a server asks by holding the call open. A reply cannot
        # pause in the middle of a call, so such a server is not invited to ask.
        offered = {
            name: value for name, value in message.params["capabilities"].items() if name != "elicitation"
        }
        message = replace(message, params={**message.params, "capabilities": offered})
    result = await send(message)
    if message.method == "tools/list":
        return listing.repair(result)
    if message.method == "tools/call" and "structuredContent" in result:
        return result | {"content": result.get("content") or []}
    return result


async def _refuse_to_wait(context: object, params: object) -> types.ErrorData:
    problem = "The user can be asked only through input_required, of protocol version 2026-07-28"
    return types.ErrorData(code=types.INVALID_REQUEST, message=problem)


def _was_never_sent(cause: BaseException | None) -> bool:
    """Whether a call failed before it left. A failed GET was resuming a call that the server has taken."""
    return isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout) and cause.request.method == "POST"


def _first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _diagnose(error: BaseException, status: int | None, server: Server) -> CannotConnect:
    """Why a connection failed, without the text of an HTTP error, which quotes the URL."""
    if status in (401, 403):
        remedy = f"Give a token that it accepts as --tool-option {server.name}.key=TOKEN."
        if server.user_headers:
            remedy += " It lists the tools, and a header.NAME with the user's secret replaces it in calls."
        return CannotConnect(f"it refuses the credentials (HTTP {status})", remedy)
    if status in WRONG_TRANSPORT:
        return CannotConnect(
            f"it answers HTTP {status}", "Check the URL's path, which is often /mcp or /sse."
        )
    remedy = (
        "Check that its command runs by itself." if server.command else "Check its URL, and that it is up."
    )
    if status is not None:
        return CannotConnect(f"it answers HTTP {status}", remedy)
    if isinstance(error, TimeoutError):
        return CannotConnect("it does not answer", remedy)
    if isinstance(error, httpx2.RequestError) or isinstance(error.__cause__, httpx2.RequestError):
        return CannotConnect("it cannot be reached", remedy)
    if isinstance(error, OSError):
        return CannotConnect(f"it cannot be started ({error.strerror})", "Check its command and its folder.")
    said = " ".join(error.message.split())[:200] if isinstance(error, MCPError) else type(error).__name__
    return CannotConnect(said, remedy)
