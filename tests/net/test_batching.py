import asyncio
import ssl
from contextlib import AsyncExitStack, asynccontextmanager
from time import monotonic, thread_time

import pytest
import trustme
import uvloop

from harness.waiting import soon, until
from worker.errors import StreamBroken
from worker.net import batching
from worker.net.batching import CAN_BATCH, MIN_BATCHED_STREAMS
from worker.net.endpoint import Endpoint
from worker.net.http import HttpClient

pytestmark = pytest.mark.skipif(not CAN_BATCH, reason="streams are not batched on Windows")

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Streams:
    """A client, and a server whose answers the test writes."""

    def __init__(self, stack):
        self.stack, self.writers, self.connections = stack, [], 0
        self.hung_up = asyncio.Event()

    async def answer(self, reader, writer):
        self.connections += 1
        self.stack.callback(writer.close)
        while line := await reader.readline():
            if line == b"\r\n":
                self.writers.append(writer)
                writer.write(HEAD)
        self.hung_up.set()

    async def open(self, count):
        """The last of so many new responses, and the server's end of it."""
        for _ in range(count):
            response = await self.stack.enter_async_context(self.client.request("GET", "/"))
            self.client.allow_batching(response)
        return response, self.writers[-1]


@asynccontextmanager
async def open_streams(interval, tls=None):
    async with AsyncExitStack() as stack:
        streams = Streams(stack)
        server = await asyncio.start_server(streams.answer, "127.0.0.1", 0, ssl=tls)
        await stack.enter_async_context(server)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        streams.client = HttpClient(Endpoint(url, name="server"), batch_interval=interval)
        stack.push_async_callback(streams.client.close)
        yield streams


@pytest.fixture(autouse=True)
def rarely_measured(monkeypatch):
    """The load of the tests' own process is not to stop the batching."""
    monkeypatch.setattr(batching, "LOAD_PERIOD", 999)


@pytest.fixture
async def streams(request):
    async with open_streams(getattr(request, "param", 0.01)) as streams:
        yield streams


@pytest.mark.parametrize("streams", [10**6], indirect=True)
async def test_only_a_stream_among_many_waits_for_the_batch(streams):
    early, early_writer = await streams.open(MIN_BATCHED_STREAMS - 1)
    late, late_writer = await streams.open(1)
    late_writer.write(chunk(b"late"))
    early_writer.write(chunk(b"early"))
    assert await soon(early.content.readany()) == b"early"
    assert late.content.read_nowait() == b""


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_each_beat_delivers_what_has_arrived_on_either_event_loop(run):
    async def read_one_by_one():
        async with open_streams(0.01) as streams:
            response, writer = await streams.open(MIN_BATCHED_STREAMS)
            for token in (b"a", b"b", b"c"):
                streams.client.allow_batching(response)
                writer.write(chunk(token))
                assert await soon(response.content.readany()) == token

    run(read_one_by_one())


async def test_a_batched_stream_arrives_whole_and_its_connection_serves_the_next_request(streams):
    response, writer = await streams.open(MIN_BATCHED_STREAMS)
    pieces = [b"%d," % number * (1 + number % 7 * 100) for number in range(3000)]
    writer.write(b"".join(map(chunk, pieces)) + chunk(b""))
    received = b""
    while data := await soon(response.content.readany()):
        received += data
        streams.client.allow_batching(response)
    assert received == b"".join(pieces)

    await soon(streams.open(1))
    assert streams.connections == MIN_BATCHED_STREAMS


async def test_a_connection_that_breaks_gives_what_was_held_and_then_fails(streams):
    await streams.open(MIN_BATCHED_STREAMS - 1)
    received = []

    async def read():
        async with streams.client.request("GET", "/") as response:
            streams.client.allow_batching(response)
            streams.writers[-1].write(chunk(b"last words"))
            streams.writers[-1].close()
            while True:
                received.append(await response.content.readany())

    with pytest.raises(StreamBroken):
        await soon(read())
    assert received == [b"last words"]


async def test_a_stream_whose_reader_is_behind_holds_its_server_back(streams):
    response, writer = await streams.open(MIN_BATCHED_STREAMS)
    sent = b"word " * 2**22
    writer.write(chunk(sent) + chunk(b""))
    await until(lambda: response not in streams.client._batcher._streams)
    assert response.content.total_bytes < len(sent) / 10
    assert await soon(response.read()) == sent


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("pieces", [1, 500, 5000])
def test_a_server_that_hangs_up_after_the_end_loses_nothing_of_a_reader_that_is_behind(run, pieces):
    async def read_late():
        async with open_streams(0.01) as streams:
            response, writer = await streams.open(MIN_BATCHED_STREAMS)
            other, other_writer = await streams.open(1)
            writer.write(chunk(b"word " * 20) * pieces + chunk(b""))
            writer.close()
            for _ in range(5):  # so many beats
                streams.client.allow_batching(other)
                other_writer.write(chunk(b"tick"))
                await soon(other.content.readany())
            received = b""
            while data := await soon(response.content.readany()):
                received += data
                streams.client.allow_batching(response)
            assert received == b"word " * 20 * pieces

    run(read_late())


async def test_a_busy_process_stops_batching_and_an_idle_one_starts_again(streams, monkeypatch):
    clock = {"wall": monotonic(), "cpu": thread_time()}
    monkeypatch.setattr(batching, "monotonic", lambda: clock["wall"])
    monkeypatch.setattr(batching, "thread_time", lambda: clock["cpu"])
    response, writer = await streams.open(MIN_BATCHED_STREAMS)
    for load, is_batched in ((0.5, True), (0.9, False), (0.5, False), (0.2, True)):
        clock.update(wall=clock["wall"] + 1000, cpu=clock["cpu"] + 1000 * load)
        streams.client.allow_batching(response)
        assert (response in streams.client._batcher._streams) == is_batched
        writer.write(chunk(b"word"))
        assert await soon(response.content.readany()) == b"word"


async def test_an_encrypted_stream_is_read_as_it_comes(monkeypatch):
    authority = trustme.CA()
    ours, theirs = ssl.create_default_context(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.configure_trust(ours)
    authority.issue_cert("127.0.0.1").configure_cert(theirs)
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", ours)
    async with open_streams(10**6, tls=theirs) as streams:
        response, writer = await streams.open(MIN_BATCHED_STREAMS)
        writer.write(chunk(b"secret"))
        assert await soon(response.content.readany()) == b"secret"


async def test_leaving_a_batched_stream_closes_its_connection(streams):
    await streams.open(MIN_BATCHED_STREAMS - 1)
    async with streams.client.request("GET", "/") as response:
        streams.client.allow_batching(response)
    await soon(streams.hung_up.wait())


@pytest.mark.parametrize("streams", [0], indirect=True)
async def test_an_interval_of_0_turns_batching_off(streams):
    response, _ = await streams.open(MIN_BATCHED_STREAMS)
    assert response not in streams.client._batcher._streams
