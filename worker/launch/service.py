"""What `chat-worker run` does."""

import asyncio
import gc
from contextlib import AsyncExitStack, suppress

from worker.launch.assembly import Worker, open_worker
from worker.launch.coordinator import with_model_config
from worker.launch.model import runs_locally
from worker.launch.process import on_signals
from worker.settings import Settings


async def serve(settings: Settings) -> None:
    """Until a signal has drained it. A signal during start-up ends it at once."""
    if settings.per_gpu and runs_locally(with_model_config(settings)):
        from worker.launch.per_gpu import serve_per_gpu, visible_gpus

        if len(gpus := visible_gpus()) > 1:
            await serve_per_gpu(settings, gpus)
            return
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
            await worker.runner.run()

    def stop() -> None:
        if worker is None:
            task.cancel()
        else:
            worker.runner.drain()

    task = asyncio.create_task(run())
    with on_signals(stop), suppress(asyncio.CancelledError):
        await task
