"""One worker as a process's whole job."""

import asyncio
from contextlib import AsyncExitStack, suppress

from worker.launch.assembly import Worker, open_worker
from worker.launch.process import on_signals
from worker.settings import Settings


async def serve(settings: Settings) -> None:
    """Until a signal has drained it. A signal during start-up ends it at once."""
    worker: Worker | None = None

    async def run() -> None:
        nonlocal worker
        async with AsyncExitStack() as stack:
            if settings.port is not None:
                from worker.launch.probes import serve_probes

                await stack.enter_async_context(serve_probes(settings, lambda: worker))
            worker = await stack.enter_async_context(open_worker(settings))
            await worker.runner.run()

    def stop() -> None:
        if worker is None:
            task.cancel()
        else:
            worker.runner.drain()

    task = asyncio.create_task(run())
    with on_signals(stop), suppress(asyncio.CancelledError):
        await task
