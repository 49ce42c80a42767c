"""A client and coordinators in this process, on a queue of their own. Tests play the reply pipeline."""

import asyncio
import secrets
from contextlib import AsyncExitStack

from harness.waiting import DEADLINE, soon, until
from tests.support.replies import services
from worker import Client
from worker.coordinators.base import Slots
from worker.coordinators.redis.coordinator import RedisCoordinator
from worker.coordinators.redis.partitioned import PartitionedCoordinator
from worker.protocol import ResetResponse, TokenResponse
from worker.protocol.state import ReplyState
from worker.queue.layout import Queue
from worker.reply.runner import Runner


def new_coordinator(redis, **options):
    kind = PartitionedCoordinator if "partitions" in options else RedisCoordinator
    return kind(redis.url, **{"lease": DEADLINE} | options)


class QueueRig:
    def __init__(self, redis):
        self.redis = redis
        self.model = f"model-{secrets.token_hex(4)}"
        self.queue = Queue.of_model(self.model)
        self._stack = AsyncExitStack()
        self._workers = []

    async def __aenter__(self):
        self.client = await self.new_client()
        return self

    async def __aexit__(self, *exc_info):
        for worker in list(self._workers):
            await self.stop(worker)
        await self._stack.aclose()

    async def new_client(self, **options):
        return await self._stack.enter_async_context(
            Client(self.redis.url, **{"timeout": DEADLINE} | options)
        )

    async def worker(self, **options):
        worker = new_coordinator(self.redis, **{"model": self.model} | options)
        self._workers.append(await worker.__aenter__())
        return worker

    async def runner(self, backend, *, concurrency, margin=0, tools=(), **parts):
        """A whole worker in this process. Its `task` ends once it has drained, and `id` is on its events."""
        worker = await self.worker(concurrency=concurrency, tools=tools)
        options = {"concurrency": concurrency, "drain_timeout": 10 * DEADLINE, "grace": 0, "margin": margin}
        runner = Runner(worker, await services(backend, **parts), **options)
        runner.id, runner.coordinator, runner.task = worker.worker_id, worker, self.start(runner.run())
        return runner

    async def stop(self, worker, error=None):
        self._workers.remove(worker)
        await worker.__aexit__(type(error), error, None)

    async def kill(self, worker):
        """To Redis this is kill -9: the connections close, and nothing more is said."""
        self._workers.remove(worker)
        await worker._background.stop()
        await worker._servers.close()

    async def submit(self, text="Hi", **options):
        return await self.client.submit(text, **{"model": self.model} | options)

    async def running(self, **options):
        """A new reply, and its job in the hands of a new worker."""
        reply = await self.submit(**options)
        return reply, await claim(await self.worker())

    async def status(self):
        [status] = await self.client.status([self.model])
        return status

    def key_names(self):
        return [key.removeprefix(self.queue.prefix) for key in self.redis.keys(self.queue.prefix + "*")]

    def scripts_run(self):
        return self.redis.info("commandstats").get("cmdstat_evalsha", {"calls": 0})["calls"]

    def stored_bytes(self):
        return sum(self.redis.call("MEMORY USAGE", key, "SAMPLES", 0) or 0 for key in self.redis.keys("*"))

    def start(self, coroutine):
        task = asyncio.ensure_future(coroutine)
        self._stack.callback(task.cancel)
        return task

    def watch(self, reply):
        return Watcher(self, reply)


class Watcher:
    """Reads a reply in the background."""

    def __init__(self, harness, reply):
        self.events = []
        self.task = harness.start(self._read(reply))

    @property
    def text(self):
        return text_of(self.events)

    @property
    def resets(self):
        return sum(isinstance(event, ResetResponse) for event in self.events)

    async def sees(self, text):
        await until(lambda: self.text == text or (self.task.done() and self.task.result()))

    async def final(self):
        await soon(self.task)
        return self.events[-1]

    async def _read(self, reply):
        async for event in reply:
            self.events.append(event)


def text_of(events):
    return ReplyState("", events).success("length").text


async def claim(worker):
    return await soon(worker.claim())


async def claims_nothing(worker):
    """One look at the queue finds no job for this worker."""
    return not await worker._take(Slots(1))


def token(job, text):
    return TokenResponse(request_id=job.request.id, text=text)


async def say(job, *texts):
    """Send tokens, and wait until they are stored."""
    for text in texts[:-1]:
        await job.send(token(job, text))
    await soon(job.commit(token(job, texts[-1])))


async def finish(job, text=""):
    final = ReplyState(job.request.id, [token(job, text)]).success("eos_token")
    await soon(job.commit(final))


async def events_of(reply):
    async with asyncio.timeout(DEADLINE):
        return [event async for event in reply]
