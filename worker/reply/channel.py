"""Carries what tools and hooks tell the interface into a reply's log, within limits."""

import asyncio
import math
import threading
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from loguru import logger
from pydantic import JsonValue, TypeAdapter
from pydantic_core import from_json, to_json

from worker.coordinators.base import Job
from worker.plugins.base import CallContext, ReplyContext, RequestSecrets
from worker.protocol import DataResponse, JsonObject, ProgressResponse, storable
from worker.protocol.secrets import Mask

MAX_PROGRESS_CHARS = 500
MAX_PROGRESS_EVENTS = 1000
MAX_DATA_NAME_CHARS = 64
MAX_DATA_EVENTS = 1000
MAX_DATA_BYTES = 2**20
"""Like the two counts, it is for a whole reply, however many workers it passes."""
PROGRESS_BURST = 32
PROGRESS_INTERVAL = 1.0
"""After its first `PROGRESS_BURST` reports, a call sends only its latest, this often."""

_OBJECT = TypeAdapter[JsonObject](JsonObject)


class Channel:
    """Gives one reply's tools and hooks their contexts.

    Their events go straight to the job, since they change nothing in the reply's state.
    """

    def __init__(self, job: Job) -> None:
        self.mask = Mask(job.request.secrets.values())
        self._job = job
        self._lock = threading.Lock()
        self._progress_events = sum(isinstance(event, ProgressResponse) for event in job.history)
        sizes = [len(to_json(event.value)) for event in job.history if isinstance(event, DataResponse)]
        self._data_events, self._data_bytes = len(sizes), sum(sizes)
        self._has_warned = False

    @asynccontextmanager
    async def of_reply(self) -> AsyncIterator[ReplyContext]:
        """A context for a hook that has no call. What it sends is in the log before the block is left."""
        async with _Outbox(self, self._job.request.id, None) as outbox:
            yield ReplyContext(**self._common(), _interface=outbox)

    @asynccontextmanager
    async def of_call(
        self, call_id: str, answers: Sequence[JsonValue] = (), state: str = ""
    ) -> AsyncIterator[CallContext]:
        """As `of_reply`, for one run of a tool or of a hook around it."""
        async with _Outbox(self, self._job.request.id, call_id) as outbox:
            yield CallContext(
                **self._common(), _interface=outbox, call_id=call_id, answers=tuple(answers), state=state
            )

    def admit_data(self, size: int) -> bool:
        """Count a data event towards the reply's limits, or return False. Any thread may call this."""
        with self._lock:
            if self._data_events < MAX_DATA_EVENTS and self._data_bytes + size <= MAX_DATA_BYTES:
                self._data_events += 1
                self._data_bytes += size
                return True
        self.warn(f"a reply may emit {MAX_DATA_EVENTS} values, of {MAX_DATA_BYTES} bytes in all")
        return False

    def warn(self, reason: str) -> None:
        """Log why a value was dropped. An exception would fail a tool that may have done its work."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Dropped what a plugin gave to context.emit: {}", reason)

    async def send(self, event: ProgressResponse | DataResponse) -> None:
        if isinstance(event, ProgressResponse):
            self._progress_events += 1
            if self._progress_events > MAX_PROGRESS_EVENTS:
                return
        await self._job.send(event)

    def _common(self) -> dict[str, Any]:
        request = self._job.request
        return {
            "reply_id": request.id,
            "tenant": request.tenant,
            "user": request.user,
            "metadata": request.metadata,
            "secrets": RequestSecrets(request.secrets),
        }


class _Outbox:
    """The events of one context, on their way from any thread to the worker's event loop."""

    def __init__(self, channel: Channel, reply_id: str, call_id: str | None) -> None:
        self.cancelled = False
        self._channel, self._reply_id, self._call_id = channel, reply_id, call_id
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._waiting: deque[ProgressResponse | DataResponse] = deque()
        self._latest: ProgressResponse | None = None
        """A report that waits for the interval to pass, and that a later one replaces."""
        self._reports = 0
        self._is_open = True
        self._has_news = asyncio.Event()

    def __deepcopy__(self, memo: object) -> "_Outbox":
        return self  # Each function gets a copy of the context, and all write to the same log.

    async def __aenter__(self) -> "_Outbox":
        self._sender = asyncio.create_task(self._keep_sending())
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.cancelled = kind is asyncio.CancelledError
        with self._lock:
            self._is_open = False
        self._sender.cancel()
        if not self.cancelled:
            await self._send_waiting()
            await self._send_latest()

    def progress(self, text: str, fraction: float | None) -> None:
        event = ProgressResponse(
            request_id=self._reply_id,
            call_id=self._call_id,
            text=storable(self._channel.mask.text(str(text))[:MAX_PROGRESS_CHARS]),
            fraction=None if fraction is None or math.isnan(fraction) else min(max(float(fraction), 0), 1),
        )
        with self._lock:
            self._reports += 1
            if self._reports > PROGRESS_BURST:
                self._latest = event  # It needs no waking: the sender looks at every interval.
            else:
                self._add(event)

    def emit(self, name: str, value: object) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_DATA_NAME_CHARS):
            raise ValueError(f"the name for context.emit is text of 1 to {MAX_DATA_NAME_CHARS} characters")
        mask = self._channel.mask
        try:
            written = to_json(value, fallback=str, inf_nan_mode="null")
            if not (self._is_open and self._channel.admit_data(len(written))):
                return
            shown = _OBJECT.validate_python({"value": mask.json(from_json(written))})["value"]
        except ValueError:
            self._channel.warn("it cannot be stored as JSON")
            return
        name = storable(mask.text(name))
        with self._lock:
            self._add(DataResponse(request_id=self._reply_id, call_id=self._call_id, name=name, value=shown))

    def _add(self, event: ProgressResponse | DataResponse) -> None:
        """Queue an event. The caller holds the lock. A thread that outlives its call is ignored."""
        if self._is_open:
            self._waiting.append(event)
            with suppress(RuntimeError):  # The worker's loop has closed.
                self._loop.call_soon_threadsafe(self._has_news.set)

    async def _keep_sending(self) -> None:
        due = self._loop.time() + PROGRESS_INTERVAL
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(due):
                    await self._has_news.wait()
            self._has_news.clear()
            await self._send_waiting()
            if self._loop.time() >= due:
                due = self._loop.time() + PROGRESS_INTERVAL
                await self._send_latest()

    async def _send_waiting(self) -> None:
        while self._waiting:
            await self._channel.send(self._waiting.popleft())

    async def _send_latest(self) -> None:
        with self._lock:
            latest, self._latest = self._latest, None
        if latest is not None:
            await self._channel.send(latest)
