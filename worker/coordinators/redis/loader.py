"""Fetches the requests and logs of claimed jobs, many in each round trip."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from time import monotonic

from pydantic import ValidationError

from worker.coordinators.redis.lease import Lease
from worker.coordinators.redis.preloader import PreloadedLog
from worker.errors import InvalidRequest, ReplyDamaged
from worker.protocol import Event, WorkRequest
from worker.queue.history import read_pages
from worker.queue.records import StoredRequest
from worker.queue.store import QueueStore
from worker.queue.submission import copy_of, with_secrets

MAX_SHORT_LOG_ENTRIES = 1024
MAX_HOLD_SECONDS = 0.6
"""How long the jobs of a batch may wait for each other."""


@dataclass
class Loaded:
    """What Redis has of a claimed job. Its lease has the same log."""

    lease: Lease
    stored: StoredRequest
    history: list[Event] = field(default_factory=list)
    is_damaged: bool = False


class Loader:
    """Loads one batch of claimed jobs."""

    def __init__(self, store: QueueStore) -> None:
        self._store = store
        self._shared: dict[bytes, WorkRequest] = {}
        """The requests that have copies, each parsed once."""

    async def load(
        self, leases: Sequence[Lease], preloaded: Mapping[str, PreloadedLog]
    ) -> AsyncGenerator[Loaded, None]:
        """The jobs, from the shortest log to the longest.

        Those with short logs come together. Otherwise the first replies would stream while the last are
        read, and take the time that those need. No job waits for a long log.
        """
        reply_ids = [lease.claim.reply_id for lease in leases]
        requests, unchanged = await self._read_requests(reply_ids, preloaded)
        jobs = dict(zip(reply_ids, map(Loaded, leases, requests), strict=True))
        for job in jobs.values():
            if not job.stored.length:
                yield job
        whole = [jobs.pop(reply_id) for reply_id in unchanged]
        for job, log in zip(whole, unchanged.values(), strict=True):
            job.history = log.events
            if job.lease.state == "open":
                job.lease.resume_after(log.entries)
        lengths = {reply_id: job.stored.length for reply_id, job in jobs.items()}
        hold_until = monotonic() + MAX_HOLD_SECONDS
        async with aclosing(read_pages(self._store, lengths)) as pages:
            async for page in pages:
                job = jobs[page.reply_id]
                try:
                    job.history += page.events(top_tokens=False)
                except ReplyDamaged:
                    job.is_damaged = True
                if job.lease.state == "open":
                    job.lease.resume_after(page.entries)
                if page.numbers[-1] == job.stored.length:
                    whole.append(jobs.pop(page.reply_id))
                if job.stored.length > MAX_SHORT_LOG_ENTRIES or monotonic() > hold_until:
                    while whole:
                        yield whole.pop(0)
        for job in whole:
            yield job

    async def _read_requests(
        self, reply_ids: Sequence[str], preloaded: Mapping[str, PreloadedLog]
    ) -> tuple[list[StoredRequest], dict[str, PreloadedLog]]:
        """The requests, and those preloaded logs that have neither grown nor been rewritten since."""
        known = [reply_id for reply_id in reply_ids if reply_id in preloaded]
        if not known:
            return await self._store.read_requests(reply_ids), {}
        requests, statuses = await asyncio.gather(
            self._store.read_requests(reply_ids), self._store.check(known)
        )
        # A failover can come between the two reads, so they have to agree.
        lengths = {reply_id: request.length for reply_id, request in zip(reply_ids, requests, strict=True)}
        return requests, {
            reply_id: preloaded[reply_id]
            for reply_id, status in zip(known, statuses, strict=True)
            if status
            and status.length == lengths[reply_id]
            and preloaded[reply_id].entries[-1].cursor == status.end
        }

    def request_of(self, job: Loaded) -> WorkRequest:
        """Raises `ReplyDamaged` if Redis has lost part of the job, and `InvalidRequest`."""
        payload, copy = job.stored.request, job.stored.copy
        if payload is None or job.is_damaged:
            raise ReplyDamaged
        try:
            if copy is None:
                return with_secrets(WorkRequest.model_validate_json(payload), job.stored.secrets)
            if payload not in self._shared:
                self._shared[payload] = WorkRequest.model_validate_json(payload)
        except ValidationError as error:
            raise InvalidRequest.from_validation(error) from None
        request = copy_of(self._shared[payload], job.lease.claim.reply_id, copy)
        return with_secrets(request, job.stored.secrets)
