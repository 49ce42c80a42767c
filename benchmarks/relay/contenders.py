"""Relays under test. Each is a process that can be given a load."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import psutil
from websockets.asyncio.server import ServerConnection, serve

from harness.oasst_server import work_frame
from harness.processes import worker
from harness.redis_servers import RedisServer
from worker import Client

MODEL = "bench"


@dataclass(frozen=True)
class Relay:
    process: psutil.Process
    run: Callable[[str, int, int], Awaitable[None]]
    """Takes a prompt, a number of replies and their length, and returns when all have ended."""
    redis: RedisServer | None = None

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])


@asynccontextmanager
async def python(module: str, *arguments: str) -> AsyncIterator[asyncio.subprocess.Process]:
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", module, *arguments, stdout=-1)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@asynccontextmanager
async def token_server() -> AsyncIterator[str]:
    async with python("benchmarks.relay.token_server") as process:
        yield (await process.stdout.readline()).decode().strip()


class Sink:
    """Hands out Open-Assistant work, and only counts what comes back."""

    def __init__(self) -> None:
        self.connected: asyncio.Future[ServerConnection] = asyncio.get_running_loop().create_future()

    async def handle(self, socket: ServerConnection) -> None:
        await socket.recv()
        self.connected.set_result(socket)
        await socket.wait_closed()

    async def run(self, prompt: str, replies: int, tokens: int) -> None:
        socket = await self.connected
        for _ in range(replies):
            await socket.send(json.dumps(work_frame(prompt, sampling={"max_new_tokens": tokens})))
        finals = frames = 0
        while finals < replies:
            frame = await socket.recv(decode=False)
            frames, finals = frames + 1, finals + (b'"generated_text"' in frame)
            assert b'"error"' not in frame, frame
        assert frames == replies * (tokens + 1)


@asynccontextmanager
async def sink() -> AsyncIterator[tuple[Sink, str]]:
    counter = Sink()
    async with serve(counter.handle, "127.0.0.1", 0, max_queue=1024) as server:
        yield counter, f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@asynccontextmanager
async def bare(backend: str) -> AsyncIterator[Relay]:
    async with sink() as (counter, url), python("benchmarks.relay.bare", url, backend) as process:
        await counter.connected
        yield Relay(psutil.Process(process.pid), counter.run)


def relay_worker(backend: str, **settings: object):
    return worker(backend="tgi", backend_url=backend, **settings)


@asynccontextmanager
async def on_open_assistant(backend: str, slots: int) -> AsyncIterator[Relay]:
    settings = {"model_config_name": "distilgpt2", "concurrency": slots}
    async with sink() as (counter, url), relay_worker(backend, coordinator=url, **settings) as process:
        yield Relay(psutil.Process(process.pid), counter.run)


@asynccontextmanager
async def on_redis(backend: str, slots: int) -> AsyncIterator[tuple[Relay, Client]]:
    async def run(prompt: str, replies: int, tokens: int) -> None:
        chat = [{"role": "user", "content": prompt}]
        last = [await client.submit(chat, model=MODEL, max_new_tokens=tokens) for _ in range(replies)][-1]
        while (queue := (await client.status([MODEL]))[0]).waiting or queue.running:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        assert (await last.result()).usage.completion_tokens == tokens

    with RedisServer() as redis:
        settings = {"coordinator": redis.url, "served_name": MODEL, "concurrency": slots}
        async with relay_worker(backend, **settings) as process, Client(redis.url) as client:
            yield Relay(psutil.Process(process.pid), run, redis), client
