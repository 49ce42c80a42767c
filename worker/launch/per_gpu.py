"""One worker for each GPU, behind one set of probes."""

import asyncio
import os
import socket
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, ExitStack, suppress

import aiohttp
import pynvml
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from worker.launch.children import Children
from worker.launch.probes import serve_probes
from worker.launch.process import on_signals
from worker.settings import Settings

_CHILD_TIMEOUT = aiohttp.ClientTimeout(total=3)


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in map(str.strip, listed.split(",")) if gpu not in ("", "-1")]
    try:
        pynvml.nvmlInit()
        return [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


async def serve_per_gpu(settings: Settings, gpus: list[str]) -> None:
    """Run a child worker on each of `gpus`, until a signal has drained them."""
    ports = dict(zip(gpus, _free_ports(len(gpus)), strict=True))
    children = Children(
        settings,
        [
            {"CUDA_VISIBLE_DEVICES": gpu, "CHAT_WORKER_HOST": "127.0.0.1", "CHAT_WORKER_PORT": str(port)}
            for gpu, port in ports.items()
        ],
    )
    async with AsyncExitStack() as stack:
        stack.enter_context(on_signals(children.drain))
        if settings.port is not None:
            session = await stack.enter_async_context(aiohttp.ClientSession(timeout=_CHILD_TIMEOUT))
            workers = _Workers(session, ports)
            probes = serve_probes(settings.host, settings.port, workers.is_ready, workers.scrape)
            await stack.enter_async_context(probes)
        await children.run()


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


class _Workers:
    """Asks the workers' own probe routes. The group is ready while any of them is."""

    def __init__(self, session: aiohttp.ClientSession, ports: Mapping[str, int]) -> None:
        self._session = session
        self._ports = ports

    async def is_ready(self) -> bool:
        return any((await self._ask_all("/ready")).values())

    async def scrape(self) -> bytes:
        return generate_latest(_Merged(await self._ask_all("/metrics")))

    async def _ask_all(self, route: str) -> dict[str, str]:
        """Each worker's answer, which is empty unless it was a 200."""

        async def ask(port: int) -> str:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with self._session.get(
                    f"http://127.0.0.1:{port}{route}", raise_for_status=True
                ) as response:
                    return await response.text()
            return ""

        return dict(zip(self._ports, await asyncio.gather(*map(ask, self._ports.values())), strict=True))


class _Merged(Collector):
    """The workers' pages of metrics as one, with a `gpu` label on each sample."""

    def __init__(self, pages: Mapping[str, str]) -> None:
        self._pages = pages

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for gpu, page in self._pages.items():
            for family in text_string_to_metric_families(page):
                metric = merged.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                metric.samples += [
                    sample._replace(labels={**sample.labels, "gpu": gpu}) for sample in family.samples
                ]
        return merged.values()
