"""A real Redis and gateways in this process. The test itself plays the worker, event by event."""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import aiohttp

from harness.gateway import HI
from harness.waiting import DEADLINE, soon, until
from tests.support.queues import new_coordinator
from worker import Client
from worker.coordinators.redis.partitioned import PartitionedCoordinator
from worker.gateway.auth import ApiKey
from worker.gateway.options import GatewayOptions
from worker.gateway.server import listen
from worker.net.sse import SseParser
from worker.protocol import AttemptStarted, TokenResponse
from worker.protocol.state import ReplyState

MODEL = "test/model"
CHAT = {"model": MODEL, "messages": HI}


def key(tenant, **rights):
    return ApiKey(key=f"secret-key-of-{tenant}-0123456789", tenant=tenant, **rights)


def bearer(api_key):
    return {"Authorization": f"Bearer {api_key.key}"}


@dataclass
class Answer:
    status: int
    headers: Any
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        found = [event.data for event in SseParser().feed(self.text.encode()) if event.data]
        return [data if data == "[DONE]" else json.loads(data) for data in found]


class ClaimedJob:
    """A claimed job."""

    def __init__(self, job):
        self.job, self.request, self.id = job, job.request, job.request.id
        self.state = ReplyState(self.id, job.history)

    async def send(self, kind, **fields):
        event = kind(request_id=self.id, **fields)
        self.state.apply(event)
        await self.job.commit(event)

    async def say(self, *texts, **fields):
        for text in texts:
            await self.send(TokenResponse, **{"text": text, "token_id": 7, "log_prob": -0.5} | fields)

    async def end(self, reason="eos_token", calls=()):
        await self.job.send(self.state.success(reason, calls))

    async def fail(self, error):
        await self.job.send(self.state.failure(error))


class Rig:
    def __init__(self, redis):
        self.redis = redis
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        self.client = await self._stack.enter_async_context(Client(self.redis.url, timeout=DEADLINE))
        self.http = await self._stack.enter_async_context(aiohttp.ClientSession())
        self.worker = await self.new_worker()
        await self.new_gateway()
        return self

    async def __aexit__(self, *exc_info):
        await self._stack.aclose()

    async def new_gateway(self, *, client=None, supervisor=None, **options):
        """Requests go to it from now on."""
        own = await self._stack.enter_async_context(Client(self.redis.url, **client or {}))
        options = GatewayOptions(**{"port": 0, "shutdown_timeout": 0.01, "header_delay": DEADLINE} | options)
        self.url = (await self._stack.enter_async_context(listen(own, options, supervisor))).url

    async def new_worker(self, model=MODEL, **options):
        tools = ("calculator", "clock")
        worker = new_coordinator(self.redis, model=model, concurrency=64, tools=tools, **options)
        await self._stack.enter_async_context(worker)

        async def is_listed():
            return model in await self.client.models()

        await until(is_listed)
        return worker

    async def pause(self, worker):
        """Have a worker say that its backend is down."""
        worker.pause()
        for member in worker._members if isinstance(worker, PartitionedCoordinator) else [worker]:
            await member._renew()

    async def claim(self, worker=None, **attempt):
        script = ClaimedJob(await soon((worker or self.worker).claim()))
        await script.send(AttemptStarted, fingerprint="test", prompt_tokens=3, **attempt)
        return script

    async def ask(self, method, route, body=None, **options):
        async with self.http.request(method, self.url + route, json=body, **options) as response:
            return Answer(response.status, response.headers, await soon(response.text()))

    def start(self, awaitable):
        task = asyncio.ensure_future(awaitable)
        self._stack.callback(task.cancel)
        return task

    async def begin(self, route, body, **options):
        """A request that is under way, and its job."""
        asking = self.start(self.ask("POST", route, body, **options))
        claiming = self.start(self.claim())
        await asyncio.wait([asking, claiming], return_when=asyncio.FIRST_COMPLETED)
        assert not asking.done() or asking.result().status < 300, asking.result().text
        return asking, await claiming

    async def answered(self, route, body, *texts, **options):
        """The response and the job, for a reply of these tokens."""
        asking, script = await self.begin(route, body, **options)
        await script.say(*texts)
        await script.end()
        return await asking, script.request

    async def open_jobs(self, model=MODEL):
        [queue] = await self.client.status([model])
        return queue.waiting + queue.running

    async def until_idle(self):
        async def is_idle():
            return not await self.open_jobs()

        await until(is_idle)
