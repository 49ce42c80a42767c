"""Real worker processes on one queue, with a client. The benchmarks use it too."""

from contextlib import AsyncExitStack

from harness import processes
from harness.waiting import DEADLINE, until
from worker import Client

MODEL = "takeover"


def on_tgi(server):
    return {"backend": "tgi", "backend_url": server.url, "tokenizer": "none"}


class Fleet:
    def __init__(self, redis_url, **settings):
        self.client = Client(redis_url, timeout=DEADLINE)
        self._settings = {"coordinator": redis_url, "served_name": MODEL, **settings}
        self.model = self._settings["served_name"]
        self._stack = AsyncExitStack()
        self._processes = {}

    async def __aenter__(self):
        await self._stack.enter_async_context(self.client)
        return self

    async def __aexit__(self, *exc_info):
        await self._stack.__aexit__(*exc_info)

    async def start(self, **settings):
        """A new worker, once it takes jobs. Its `id` is the one that its events carry."""
        process = await self._stack.enter_async_context(
            processes.worker(wait=False, **self._settings | settings)
        )
        await process.ready()

        async def find_id():
            return next(
                (worker.id for worker in (await self.status()).workers if worker.pid == process.pid), None
            )

        process.id = await until(find_id)
        self._processes[process.id] = process
        return process

    def author_of(self, event):
        return self._processes[event.worker]

    async def submit(self, prompt, **options):
        return await self.client.submit(prompt, model=self.model, **options)

    async def status(self):
        [status] = await self.client.status([self.model])
        return status
