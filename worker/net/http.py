"""HTTP for long streams, with every failure translated into our error tree."""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp
from loguru import logger
from pydantic_core import from_json

from worker.errors import (
    BackendError,
    BackendOverloaded,
    BackendTimeout,
    BackendUnavailable,
    ChatWorkerError,
    ContextOverflow,
    InvalidRequest,
    StreamBroken,
)
from worker.net.endpoint import Endpoint
from worker.telemetry.traces import trace_headers

CONNECT_TIMEOUT = 10.0
CLOSE_TIMEOUT = 0.5
MAX_BODY_BYTES = 64 * 2**10

Response = aiohttp.ClientResponse
WebSocket = aiohttp.ClientWebSocketResponse


class HttpClient:
    """Requests to one server. Only connecting has a timeout: the caller knows how long an answer may take.

    No message raised from here names an address or holds a credential.
    """

    def __init__(
        self, endpoint: Endpoint, *, connect_timeout: float = CONNECT_TIMEOUT, traced: bool = False
    ) -> None:
        """`traced`: tell the server the current span."""
        self._trace_headers: Callable[[], dict[str, str]] = trace_headers if traced else dict
        self.endpoint = endpoint
        self._connect_timeout = connect_timeout
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session is not None:
            session, self._session = self._session, None
            await session.close()

    @asynccontextmanager
    async def request(
        self, method: str, route: str, body: object = None, *, keep_alive: bool = True
    ) -> AsyncIterator[Response]:
        """One attempt, whatever its status. Leaving the block before the body's end closes the socket.

        Raises `BackendUnavailable` before the response begins, and `StreamBroken` after. Read under a
        timeout: aiohttp turns a corrupt chunk header in the middle of a body into silence.
        """
        headers = self._trace_headers() | ({} if keep_alive else {"Connection": "close"})
        with self._connecting():
            # A redirect would resend a POST as a GET, or chat text to a server that nobody chose.
            response = await self._open().request(
                method, self.endpoint.url(route), json=body, headers=headers, allow_redirects=False
            )
        try:
            with self._reading():
                yield response
        finally:
            response.release()

    @asynccontextmanager
    async def websocket(self, route: str, *, max_message_bytes: int) -> AsyncIterator[WebSocket]:
        """Like `request`. It sends no pings, which a server that is busy generating would not answer."""
        with self._connecting():
            socket = await self._open().ws_connect(
                self.endpoint.url(route),
                headers=self._trace_headers(),
                max_msg_size=max_message_bytes,
                timeout=aiohttp.ClientWSTimeout(ws_close=CLOSE_TIMEOUT),
            )
        try:
            with self._reading():
                yield socket
        finally:
            # aiohttp's own timeout starts anew with each message that a server goes on sending.
            with suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_TIMEOUT):
                    await socket.close()

    def status_error(self, response: Response, detail: str | None = None) -> ChatWorkerError:
        """What an unexpected status means on any server. `detail` is the server's own message."""
        status = response.status
        said = f"(HTTP {status}): {self.endpoint.quote(detail)}" if detail else f"(HTTP {status})."
        server = f"The {self.endpoint.name}"
        if status in (401, 403):
            # Its message may quote a part of the key, which we could not recognize.
            return BackendError(f"{server} refused this worker's credentials (HTTP {status}).")
        if status in (404, 405):
            return BackendError(f"{server} has no such route {said}")
        if status == 413:
            return ContextOverflow(f"{server} refused a request this large {said}")
        if status in (400, 422):
            return InvalidRequest(f"{server} refused the request {said}")
        retry_after = _retry_after(response)
        if status == 429 or (status >= 500 and retry_after is not None):
            return BackendOverloaded(f"{server} is overloaded {said}", retry_after=retry_after)
        if status in (408, 504):
            return BackendTimeout(f"{server} timed out {said}")
        if status >= 500:
            return BackendUnavailable(f"{server} is unavailable {said}")
        return BackendError(f"{server} gave an unexpected answer {said}")

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                # The runner limits concurrency. A second limit here would queue streams unseen.
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(total=None, connect=self._connect_timeout),
                headers=self.endpoint.headers,
                # One user's reply must not set cookies for another's.
                cookie_jar=aiohttp.DummyCookieJar(),
                middlewares=[self._upgrade_or_fail],
            )
        return self._session

    async def _upgrade_or_fail(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> Response:
        """Left alone, aiohttp lets a websocket's handshake follow redirects, with our headers."""
        response = await send(request)
        if "Upgrade" in request.headers and response.status != 101:
            response.close()
            raise self.status_error(response)
        return response

    @contextmanager
    def _connecting(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError) as error:
            self._log(error)
            raise BackendUnavailable(
                f"The {self.endpoint.name} cannot be reached: {_reason(error)}."
            ) from None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            self._log(error)
            name = self.endpoint.name
            raise StreamBroken(f"The connection to the {name} broke in the middle of its answer.") from None

    def _log(self, error: Exception) -> None:
        """aiohttp's errors hold the request's URL and headers, so they are logged clean and never chained."""
        logger.debug("{}: {}: {}", self.endpoint, type(error).__name__, self.endpoint.quote(str(error)))


async def read_json(response: Response, *, most: int = MAX_BODY_BYTES) -> Any:
    """The body, or `None` if it is not JSON or is over `most` bytes, where reading stops."""
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > most:
            return None
    return parse_json(body)


def parse_json(text: str | bytearray) -> Any:
    """The value, or `None` if the text is not JSON."""
    try:
        return from_json(text)
    except ValueError:
        pass
    try:
        # JSON can spell half of a surrogate pair. The fast parser refuses that, and nothing can store it.
        spelled_out = json.dumps(json.loads(text), ensure_ascii=False)
        return from_json(spelled_out.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    except (ValueError, RecursionError):
        return None


def _reason(error: Exception) -> str:
    match error:
        case TimeoutError():
            return "connecting timed out"
        case aiohttp.ClientConnectorCertificateError():
            return "its TLS certificate is not trusted"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed"
        case aiohttp.ClientConnectorDNSError():
            return "its host name does not resolve"
        case aiohttp.ClientConnectorError():
            return "it accepts no connection"
        case aiohttp.ClientResponseError():
            return "its answer is not HTTP"
    return "it closed the connection without an answer"


def _retry_after(response: Response) -> float | None:
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        seconds = float(value)
        return max(seconds, 0) if math.isfinite(seconds) else None
    with suppress(ValueError, TypeError, OverflowError):
        return max((parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds(), 0)
    return None
