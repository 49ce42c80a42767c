"""An HTTP client for the servers that a reply depends on, made for long streams.

Failures are raised as `BackendError`s, because that branch of our errors says whether a retry can help.
"""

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

from worker import errors
from worker.net.batching import CAN_BATCH, MIN_BATCHED_STREAMS, Batcher
from worker.net.endpoint import Endpoint
from worker.net.proxy import proxy_for
from worker.telemetry.traces import trace_headers

CLOSE_TIMEOUT = 0.5
MAX_BODY_BYTES = 64 * 2**10
READ_BUFFER_BYTES = 2**14
"""When a server is ahead of us, its events wait in the socket. Parsed, they take several times the room."""

# Why a server cannot be reached. The first class that fits applies.
_REASONS = {
    TimeoutError: "connecting timed out",
    aiohttp.ClientProxyConnectionError: "its proxy accepts no connection",
    aiohttp.ClientHttpProxyError: "its proxy refused to connect",
    aiohttp.ClientConnectorCertificateError: "its TLS certificate is not trusted",
    aiohttp.ClientSSLError: "the TLS handshake failed",
    aiohttp.ClientConnectorDNSError: "its host name does not resolve",
    aiohttp.ClientConnectorError: "it accepts no connection",
    aiohttp.ClientResponseError: "its answer is not HTTP",
    Exception: "it closed the connection without an answer",
}

Response = aiohttp.ClientResponse
WebSocket = aiohttp.ClientWebSocketResponse


class HttpClient:
    """Requests to one server. Only connecting has a timeout: the caller knows how long an answer may take.

    No message raised from here names an address or holds a credential.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        *,
        connect_timeout: float = 10.0,
        traced: bool = False,
        batch_interval: float = 0,
    ) -> None:
        """A client that connects on first use. With `traced`, requests carry the current span.

        `batch_interval` is how many seconds a stream may wait after `allow_batching`.
        """
        self.endpoint = endpoint
        self._connect_timeout = connect_timeout
        self._proxy = proxy_for(endpoint.url("/"))
        self._trace_headers: Callable[[], dict[str, str]] = trace_headers if traced else dict
        self._session: aiohttp.ClientSession | None = None
        self._open_responses = 0
        self._batcher = Batcher(batch_interval)
        self._may_batch = CAN_BATCH and batch_interval > 0

    async def close(self) -> None:
        await self._batcher.close()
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
        headers = self._headers() | ({} if keep_alive else {"Connection": "close"})
        with self._connecting():
            # A redirect would resend a POST as a GET, or chat text to a server that nobody chose.
            response = await self._open().request(
                method, self.endpoint.url(route), json=body, headers=headers, allow_redirects=False
            )
        self._open_responses += 1
        try:
            with self._reading():
                yield response
        finally:
            self._open_responses -= 1
            self._batcher.discard(response)
            response.release()

    def allow_batching(self, response: Response) -> None:
        """Let a stream's next read wait a little, if many are open. Call it after each piece with a token."""
        if self._may_batch and self._open_responses >= MIN_BATCHED_STREAMS:
            self._batcher.defer(response)

    @asynccontextmanager
    async def websocket(self, route: str, *, max_message_bytes: int) -> AsyncIterator[WebSocket]:
        """Like `request`. It sends no pings, which a server that is busy generating would not answer."""
        with self._connecting():
            socket = await self._open().ws_connect(
                self.endpoint.url(route),
                headers=self._headers(),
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

    def status_error(self, response: Response, detail: str | None = None) -> errors.ChatWorkerError:
        """What an unexpected status means on any server. `detail` is the server's own message."""
        status = response.status
        said = f"(HTTP {status}): {self.endpoint.quote(detail)}" if detail else f"(HTTP {status})."
        server = f"The {self.endpoint.name}"
        if status in (401, 403):
            # Its message may quote a part of the key, which we could not recognize.
            return errors.BackendError(f"{server} refused this worker's credentials (HTTP {status}).")
        if status in (404, 405):
            return errors.BackendError(f"{server} has no such route {said}")
        if status == 413:
            return errors.ContextOverflow(f"{server} refused a request this large {said}")
        if status in (400, 422):
            return errors.InvalidRequest(f"{server} refused the request {said}")
        retry_after = _retry_after(response)
        if status == 429 or (status >= 500 and retry_after is not None):
            return errors.BackendOverloaded(f"{server} is overloaded {said}", retry_after=retry_after)
        if status in (408, 504):
            return errors.BackendTimeout(f"{server} timed out {said}")
        if status >= 500:
            return errors.BackendUnavailable(f"{server} is unavailable {said}")
        return errors.BackendError(f"{server} gave an unexpected answer {said}")

    def _headers(self) -> dict[str, str]:
        """Each request carries these itself, since aiohttp would show a session's headers to a proxy."""
        return self.endpoint.headers | self._trace_headers()

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                # The runner limits concurrency. A second limit here would queue streams unseen.
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(total=None, connect=self._connect_timeout),
                proxy=self._proxy,
                read_bufsize=READ_BUFFER_BYTES,
                # One user's reply must not set cookies for another's.
                cookie_jar=aiohttp.DummyCookieJar(),
                middlewares=[self._must_upgrade],
            )
        return self._session

    async def _must_upgrade(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> Response:
        """Fails a websocket's handshake that is redirected, which aiohttp would follow with our headers."""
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
            reason = next(words for kind, words in _REASONS.items() if isinstance(error, kind))
            raise errors.BackendUnavailable(
                f"The {self.endpoint.name} cannot be reached: {reason}."
            ) from None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            self._log(error)
            raise errors.StreamBroken(f"The connection to the {self.endpoint.name} broke midway.") from None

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


def _retry_after(response: Response) -> float | None:
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        seconds = float(value)
        return max(seconds, 0) if math.isfinite(seconds) else None
    with suppress(ValueError, TypeError, OverflowError):
        return max((parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds(), 0)
    return None
