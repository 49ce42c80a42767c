"""The model servers, and the two routers in front of them."""

import asyncio
import sys
from asyncio.subprocess import DEVNULL
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp
import psutil

from benchmarks.relay.contenders import python
from benchmarks.router.chat_server import MODEL
from harness.gateway import gateway_process
from harness.processes import ROOT, clean_environment, worker
from harness.redis_servers import HOST, RedisServer, free_port
from harness.waiting import until

SMG_VERSION = "1.13.0"
SMG_FOLDER = ROOT / ".peers" / f"smg-{SMG_VERSION}"


@dataclass
class Contender:
    """Something that answers OpenAI's chat route at `url`."""

    name: str
    url: str
    pids: dict[str, list[int]] = field(default_factory=dict)
    """Its processes, by their role. The first is the one that clients connect to."""
    restart: Callable[[], Awaitable[None]] | None = None
    """Starts that first process again, after a kill."""

    def cpu_seconds(self) -> dict[str, float]:
        return {
            role: sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
            for role, pids in self.pids.items()
        }

    def kill(self, role: str) -> None:
        psutil.Process(self.pids[role].pop(0)).kill()


@asynccontextmanager
async def model_server() -> AsyncIterator[Contender]:
    async with python("benchmarks.router.chat_server") as process:
        url = (await process.stdout.readline()).decode().strip()
        yield Contender("Direct", url, {"server": [process.pid]})


@asynccontextmanager
async def ours(servers: list[str], slots: int, *options: str) -> AsyncIterator[Contender]:
    """A gateway, Redis, and a worker with so many slots for each server. `options` are the backend's."""

    async def restart() -> None:
        gateway = await stack.enter_async_context(gateway_process(redis))
        fleet.url, fleet.pids["gateway"] = gateway.url, [gateway.pid]

    async with AsyncExitStack() as stack:
        redis = stack.enter_context(RedisServer())
        settings = {"coordinator": redis.url, "backend": "openai", "concurrency": slots, "wait": False}
        settings["backend_option"] = options
        workers = [await stack.enter_async_context(worker(backend_url=url, **settings)) for url in servers]
        pids = {"gateway": [], "Redis": [redis.process.pid], "workers": [it.pid for it in workers]}
        fleet = Contender(" ".join(("Ours", *options)), "", pids, restart)
        await asyncio.gather(restart(), *(it.ready() for it in workers))
        yield fleet


@asynccontextmanager
async def smg(servers: list[str]) -> AsyncIterator[Contender]:
    """smg with its cache-aware policy. It exports traces only if it is asked to."""
    await install_smg()
    port = free_port()
    command = [SMG_FOLDER / "bin/python", SMG_FOLDER / "bin/smg", "launch", "--worker-urls", *servers]
    command += ["--policy", "cache_aware", "--disable-tokenizer-autoload"]
    command += ["--host", HOST, "--port", str(port), "--log-level", "error"]
    command += ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]
    environment = clean_environment({"HF_HUB_OFFLINE": "1", "OTEL_SDK_DISABLED": "true"})
    process = await asyncio.create_subprocess_exec(*command, env=environment, stdout=DEVNULL)
    router = Contender("smg", f"http://{HOST}:{port}", {"router": [process.pid]})

    async def has_all_servers() -> bool:
        assert process.returncode is None, "smg has exited."
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"{router.url}/workers") as response:
                listed = (await response.json())["workers"]
                return sum(it["is_healthy"] and it["model_id"] == MODEL for it in listed) == len(servers)
        return False

    try:
        await until(has_all_servers)
        yield router
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def install_smg() -> None:
    """Install it in an environment of its own, unless it is there."""
    if (SMG_FOLDER / "bin/smg").exists():
        return
    for command in (
        [sys.executable, "-m", "venv", SMG_FOLDER],
        [SMG_FOLDER / "bin/pip", "install", "--quiet", "--disable-pip-version-check", f"smg=={SMG_VERSION}"],
    ):
        process = await asyncio.create_subprocess_exec(*command)
        if await process.wait():
            raise SystemExit("smg could not be installed.")
