import asyncio
import traceback
from contextlib import asynccontextmanager

import pytest

from harness.waiting import SECOND, soon
from worker.errors import (
    BackendError,
    BackendOverloaded,
    BackendTimeout,
    BackendUnavailable,
    ContextOverflow,
    InvalidRequest,
    StreamBroken,
)
from worker.net.endpoint import Endpoint
from worker.net.http import HttpClient, read_json

OK = b"HTTP/1.1 200 OK\r\n"


@asynccontextmanager
async def client_of(*script, scheme="http", **options):
    """A client of a server that writes these bytes, pausing at numbers, and then closes."""

    async def answer(reader, writer):
        handlers.append(asyncio.current_task())
        try:
            await reader.read(65536)
            for step in script:
                writer.write(step) if isinstance(step, bytes) else await asyncio.sleep(step)
        except asyncio.CancelledError:
            pass
        finally:
            writer.close()

    handlers = []
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}?token=query-secret"
        client = HttpClient(Endpoint(url, name="server", key="header-secret"), **options)
        try:
            yield client
        finally:
            await client.close()
            for handler in handlers:
                handler.cancel()


async def get(client):
    async with client.request("GET", "/") as response:
        return await read_json(response)


async def test_an_answer_may_take_far_longer_than_connecting():
    pause = 0.15 * SECOND
    async with client_of(pause, OK + b"\r\n[1", pause, b",2]", connect_timeout=0.1 * SECOND) as client:
        assert await get(client) == [1, 2]
        assert client._session.timeout.total is None


async def test_connecting_has_a_timeout():
    async with client_of(600, scheme="https", connect_timeout=0.05) as client:
        with pytest.raises(BackendUnavailable, match="connecting timed out"):
            await soon(get(client))


async def test_reading_stops_at_the_bound():
    async with client_of(OK + b'\r\n"' + b"x" * 100_000, 600) as client:
        assert await soon(get(client)) is None


@pytest.mark.parametrize(
    ("script", "scheme", "kind", "words"),
    [
        ([], "http", BackendUnavailable, "without an answer"),
        ([b"-ERR Bearer header-secret\r\n\r\n"], "http", BackendUnavailable, "not HTTP"),
        ([OK + b"\r\n"], "https", BackendUnavailable, "TLS"),
        ([OK + b"Content-Length: 9\r\n\r\n[1"], "http", StreamBroken, "broke"),
        (
            [OK + b"Transfer-Encoding: chunked\r\n\r\nheader-secret\r\n"],
            "http",
            BackendError,
            "server",
        ),
    ],
)
async def test_a_broken_exchange_is_retryable_and_gives_nothing_away(logs, script, scheme, kind, words):
    async with client_of(*script, scheme=scheme) as client:
        with pytest.raises(kind, match=words) as caught:
            await soon(get(client))
    shown = "".join(traceback.format_exception(caught.value))
    assert caught.value.retryable
    assert "127.0.0.1" not in shown
    assert "-secret" not in shown + "".join(logs)


async def status_error(status, header=""):
    async with (
        client_of(f"HTTP/1.1 {status} X\r\n{header}Location: /\r\n\r\n".encode()) as client,
        client.request("POST", "/", {}) as response,
    ):
        return client.status_error(response, "not header-secret")


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (307, BackendError),
        (400, InvalidRequest),
        (403, BackendError),
        (404, BackendError),
        (413, ContextOverflow),
        (429, BackendOverloaded),
        (503, BackendUnavailable),
        (504, BackendTimeout),
    ],
)
async def test_each_status_has_its_error(status, kind):
    error = await status_error(status)
    assert type(error) is kind
    assert f"HTTP {status}" in str(error)
    assert "header-secret" not in str(error)


@pytest.mark.parametrize(
    ("value", "seconds"), [("7", 7), ("Sun, 06 Nov 1994 08:49:37 GMT", 0), ("inf", None), ("soon", None)]
)
async def test_retry_after_is_read(value, seconds):
    assert (await status_error(429, f"Retry-After: {value}\r\n")).retry_after == seconds
