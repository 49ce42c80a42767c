"""Ends the requests that wait on their connection in vain: for dead servers, or beyond their `max_wait`."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import dataclass
from time import monotonic

from worker._util.background import Background
from worker.client import Client, router_of, store_of
from worker.errors import ChatWorkerError, ReplyNotFound
from worker.protocol import events as ev

CHECK_INTERVAL = 0.25
"""Well under a stream's header delay, so that the refusal gets a status of its own."""
_PRELIMINARY = (
    ev.RewrittenPromptResponse,
    ev.PromptTokensResponse,
    ev.ResetResponse,
    ev.ProgressResponse,
    ev.DataResponse,
)


def has_begun(event: ev.Event) -> bool:
    """Whether a reply with this event has anything of the model's in it, such as text or a call."""
    return not isinstance(event, _PRELIMINARY)


@dataclass(slots=True)
class _Watched:
    """A reply whose caller is waiting."""

    start_by: float | None
    has_begun: bool = False
    """As far as is known. Its log is read only during an outage."""


class OutageWatch:
    """Fails replies with `backend_unavailable` while every worker of their model has a dead backend.

    Such workers claim nothing, so a caller would otherwise never hear why. A reply that has not begun fails
    at once, since asking again or elsewhere loses nothing. Any other has the workers' `--retry-timeout`.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._watched: dict[str, dict[str, _Watched]] = {}
        """By model and reply id. Each model has its own task, so that a lost shard delays no other."""
        self._background = Background()

    def add(self, model: str, reply_ids: list[str], max_wait: float | None) -> None:
        if model not in self._watched:
            self._watched[model] = {}
            self._background.start(self._keep_checking(model))
        start_by = None if max_wait is None else monotonic() + max_wait
        self._watched[model] |= {reply_id: _Watched(start_by) for reply_id in reply_ids}

    def discard(self, model: str, reply_ids: list[str]) -> None:
        for reply_id in reply_ids:
            self._watched.get(model, {}).pop(reply_id, None)

    async def close(self) -> None:
        await self._background.stop()

    async def _keep_checking(self, model: str) -> None:
        try:
            await asyncio.sleep(CHECK_INTERVAL)
            while replies := self._watched[model]:
                with suppress(ChatWorkerError):  # The readers of these replies report Redis's faults.
                    await self._check(model, replies)
                await asyncio.sleep(CHECK_INTERVAL)
        finally:
            del self._watched[model]

    async def _check(self, model: str, replies: dict[str, _Watched]) -> None:
        now = monotonic()
        for reply_id, watched in list(replies.items()):
            if watched.start_by is not None and watched.start_by <= now:
                watched.start_by = None
                with suppress(ReplyNotFound):
                    await self._client.follow(reply_id).info()  # The queue ends a late job when it is asked.
        if queue := await router_of(self._client).status_if_down(model):
            is_gone = all(it.backend_is_gone for it in queue.workers if it.activity != "missing")
            for reply_id, watched in list(replies.items()):
                with suppress(ReplyNotFound):
                    await self._give_up(reply_id, watched, is_gone=is_gone)

    async def _give_up(self, reply_id: str, watched: _Watched, *, is_gone: bool) -> None:
        store = store_of(self._client, reply_id)
        [status] = await store.check([reply_id])
        if status is None:
            return
        if not watched.has_begun:
            async with aclosing(self._client.follow(reply_id).pages(top_tokens=False)) as pages:
                watched.has_begun = any(map(has_begun, await anext(pages, [])))
        # A worker that holds a reply ends it itself, once its retries are over.
        if not watched.has_begun or (is_gone and status.state == "waiting"):
            # A backend may have come back since, so a reply that has moved on is spared.
            await store.end(reply_id, "unavailable", if_length=status.length)
