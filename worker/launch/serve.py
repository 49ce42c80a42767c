"""Runs one worker as the whole job of a process."""

import asyncio
import gc
from contextlib import AsyncExitStack, suppress

from worker._util import host
from worker.launch.process import on_signals
from worker.launch.worker import Worker, open_worker
from worker.settings import Settings


async def serve(settings: Settings) -> None:
    """Serve until a signal has drained the worker. A signal during start-up ends it at once."""
    worker: Worker | None = None

    async def run() -> None:
        nonlocal worker
        async with AsyncExitStack() as stack:
            if settings.port is not None:
                from worker.launch.probes import serve_own_probes

                await stack.enter_async_context(serve_own_probes(settings, settings.port, lambda: worker))
            worker = await stack.enter_async_context(open_worker(settings))
            # What is loaded by now stays, and scanning it again would pause every stream.
            gc.freeze()
            # Parsing a tokenizer leaves tens of MiB behind.
            host.trim_heap()
            await worker.runner.run()

    def stop() -> None:
        if worker is None:
            task.cancel()
        else:
            worker.runner.drain()

    task = asyncio.create_task(run())
    with on_signals(stop), suppress(asyncio.CancelledError):
        await task
