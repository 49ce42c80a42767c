"""A client's way to a model's partitions: it chooses one for each submit, and counts across all."""

import asyncio
import math
import random
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from worker._util.background import Background
from worker.errors import QueueUnavailable
from worker.queue.connection.servers import Servers, ShardDown
from worker.queue.conversation import Conversation
from worker.queue.directory import Directory, ask_each, within_timeout
from worker.queue.layout import Queue
from worker.queue.partition_store import PartitionStore
from worker.queue.partitions import Partitioning, Sighting, group_of, home_partition
from worker.queue.status import QueueStatus, merged
from worker.queue.store import QueueStore, find_queues
from worker.queue.submission import Submission

MAX_LOOKUP_WAIT = 0.5
"""For how long a conversation's next turn waits for the partitions to say which had its last."""
TICKET_LIFETIME = 5.0
"""For how long a client that dies in the middle of a submit holds up its tenant's, near their cap."""
LINE_INTERVAL = 0.01


class Router:
    """Queues submissions. For a model without partitions, that is one call to its queue."""

    def __init__(self, servers: Servers, directory: Directory, background: Background) -> None:
        self._servers = servers
        self._directory = directory
        self._background = background
        self._lot = random.getrandbits(32)
        self._turns: Counter[tuple[str, str]] = Counter()
        """How many things were placed in turn, by their kind and model."""
        self._sought: set[tuple[str, str]] = set()
        """The conversations whose partitions are being looked for, by their model and likeliest key."""

    async def place(self, submission: Submission) -> None:
        """Move a submission to its partition.

        One with an idempotency key stays in the first. A client of the first release works out the reply's id
        from the model and the key, and so could find it nowhere else.
        """
        model = submission.place.model
        if submission.place.idempotency_key is None and await self._has_partitions(model, submission.queue):
            home = await self._find_home(model, submission.conversation)
            submission.move_to(home or await self._next_in_turn("job", model))

    def only_tag(self, model: str, *, has_key: bool) -> str:
        """The tag of the one queue that such a submit can go to, or nothing if there are several."""
        return Queue.of_model(model).tag if has_key or model not in self._directory.partitioned else ""

    async def new_turn_id(self, model: str, parent: str | None) -> str:
        """An id for a turn of stored responses. Like a reply's it names a queue, which is its thread's."""
        queue = Queue.of_reply(parent) if parent else Queue.of_model(model)
        if not parent and await self._has_partitions(model, queue):
            queue = await self._next_in_turn("thread", model)
        return queue.new_reply_id("", None)

    async def submit(self, submission: Submission, max_waiting: int) -> list[Any]:
        """Queue a submission where it was placed. Returns the outcome, as submit.lua names it."""
        model, cap = submission.place.model, submission.place.max_open
        if model not in self._directory.partitioned:
            outcome = await self._submit(submission, max_waiting)
            if outcome != ["partitioned"]:
                return outcome
            await self._directory.refresh(max_age=0)
            await self.place(submission)
        partitioning = await self._directory.partitioning(model)
        submission.is_routed = True
        if submission.place.idempotency_key is None:
            max_waiting = math.ceil(max_waiting / len(group_of(partitioning.current, self._lot)))
        if cap is None:
            return await self._submit(submission, max_waiting)
        return await self._submit_in_line(submission, max_waiting, cap, partitioning)

    async def open_replies(self, model: str, tenant: str) -> int:
        return await self._count_open(await self._directory.partitioning(model), tenant, end_overdue=True)

    async def status(self, models: Sequence[str] | None) -> list[QueueStatus]:
        """The status of these models, or of all that a scan finds."""
        await self._directory.refresh()
        queues: dict[Queue, str | None] = {Queue.of_model(name): name for name in models or ()}
        if models is None:
            found = await find_queues(self._servers, "state", "poisoned")
            queues = dict.fromkeys(found)
            await self._directory.refresh(max_age=0)
            for name, partitioning in self._directory.partitioned.items():
                if found.intersection(partitioning.known):
                    queues = {queue: it for queue, it in queues.items() if queue not in partitioning.known}
                    queues[partitioning.first] = name
            if self._servers.has_shard_down:  # The scan has left it out.
                queues |= {Queue.of_model(name): name for name in await self._directory.models()}
        statuses = [await self._status_of(queue, name) for queue, name in queues.items()]
        return sorted(statuses, key=lambda status: status.model)

    async def status_if_down(self, model: str) -> QueueStatus | None:
        """A model's status if it has live workers, and all have a dead backend. It is cheap enough to poll.

        One partition with a ready worker settles it, so the others are seldom asked.
        """
        partitioning = self._directory.last_read(model)
        if len(partitioning.current) > 1:
            up = self._that_are_up(group_of(partitioning.current, self._lot))
            for queue in up[-1:]:
                with suppress(ShardDown):
                    async with self._servers.while_up(queue):
                        sample = await QueueStore(self._servers, queue).status(model)
                    if any(worker.activity == "ready" for worker in sample.workers):
                        return None
        status = await self._status_of(partitioning.first, model)
        activities = {worker.activity for worker in status.workers} - {"missing"}
        return status if activities == {"paused"} else None

    async def _status_of(self, first: Queue, model: str | None) -> QueueStatus:
        if (partitioning := self._directory.partitioned.get(model or "")) is None:
            return await QueueStore(self._servers, first).status(model)
        return merged(
            partitioning,
            await ask_each(
                self._servers,
                partitioning.known,
                lambda queue: QueueStore(self._servers, queue).status(model),
            ),
        )

    async def _has_partitions(self, model: str, first: Queue) -> bool:
        """As far as is known without asking. Only if the first one cannot say so itself, this asks."""
        if model not in self._directory.partitioned and not self._servers.is_up(first):
            try:
                async with self._servers.while_up(first):
                    await self._servers.reach(first)
            except ShardDown:
                await self._directory.refresh()
        return model in self._directory.partitioned

    async def _find_home(self, model: str, conversation: Conversation | None) -> Queue | None:
        """The partition in which a conversation is to go on, if it has one. It has just answered."""
        if conversation is None or not conversation.earlier:
            return None
        group = group_of((await self._directory.partitioning(model)).current, self._lot)
        keys = conversation.earlier
        sought = (model, keys[0])
        if sought in self._sought:  # Many chats share this past or name, and a burst would not show as load.
            return None
        sightings: dict[Queue, Sighting] = {}

        async def ask(queue: Queue) -> None:
            with suppress(QueueUnavailable):
                async with self._servers.while_up(queue):
                    sightings[queue] = await PartitionStore(self._servers, queue).look_for(keys)

        self._sought.add(sought)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*map(ask, group)), MAX_LOOKUP_WAIT)
        finally:
            self._sought.discard(sought)
        return home_partition(sightings, is_named=conversation.is_named)

    async def _next_in_turn(self, kind: str, model: str) -> Queue:
        """The next partition in turn. It has just answered.

        A submit that has been sent may have arrived, and so can never go to another partition. That is why
        a partition is asked first.
        """
        current = (await self._directory.partitioning(model)).current
        self._turns[kind, model] += 1
        number = self._lot + self._turns[kind, model]

        async def first_to_answer() -> Queue:
            group = group_of(current, self._lot)
            queue = group[number % len(group)]
            while True:
                with suppress(ShardDown):
                    async with self._servers.while_up(queue):
                        await PartitionStore(self._servers, queue).ping()
                    return queue
                others = self._that_are_up(group) or self._that_are_up(current)
                if not others:
                    raise ShardDown
                queue = others[number // len(group) % len(others)]

        return await within_timeout(self._servers, first_to_answer)

    def _that_are_up(self, queues: Sequence[Queue]) -> list[Queue]:
        return [queue for queue in queues if not self._servers.is_down(queue)]

    async def _submit(self, submission: Submission, max_waiting: int) -> list[Any]:
        store = QueueStore(self._servers, submission.queue)
        outcome = await store.submit(submission, max_waiting)
        if outcome in (["full"], ["tenant full"]) and await store.end_overdue():
            outcome = await store.submit(submission, max_waiting)
        return outcome

    async def _submit_in_line(
        self, submission: Submission, max_waiting: int, cap: int, partitioning: Partitioning
    ) -> list[Any]:
        """Submit within a cap that spans the partitions.

        Every earlier submit is either still in line or has been counted. One can be both, so where that
        decides, this waits until those ahead have left.
        """
        tenant, jobs = submission.request.tenant, len(submission.ids)
        ticket = f"{jobs} {submission.nonce}"
        line: PartitionStore | None = None
        try:
            while True:
                queue = (self._that_are_up(partitioning.current) or [submission.queue])[0]
                try:
                    async with self._servers.while_up(queue):
                        line = PartitionStore(self._servers, queue)
                        ahead = await line.line_up(tenant, ticket, TICKET_LIFETIME)
                except ShardDown:
                    await self._servers.reach(submission.queue)
                    continue
                room = cap - await self._count_open(partitioning, tenant)
                if room < jobs:
                    room = cap - await self._count_open(partitioning, tenant, end_overdue=True)
                if room < jobs or room - ahead >= jobs:
                    # With a cap of 0, only the repeat of an earlier submit gets through.
                    submission.max_open = 0 if room < jobs else None
                    return await self._submit(submission, max_waiting)
                await asyncio.sleep(LINE_INTERVAL)
        finally:
            if line is not None:
                self._background.start(self._leave(line, tenant, ticket))

    async def _leave(self, line: PartitionStore, tenant: str, ticket: str) -> None:
        with suppress(QueueUnavailable):  # The ticket expires.
            async with self._servers.while_up(line.queue):
                await line.leave_line(tenant, ticket)

    async def _count_open(self, partitioning: Partitioning, tenant: str, *, end_overdue: bool = False) -> int:
        """A tenant's open replies in all the partitions that answer."""

        async def count(queue: Queue) -> int:
            store = QueueStore(self._servers, queue)
            if end_overdue:
                await store.end_overdue()
            return await store.count_open(tenant)

        return sum((await ask_each(self._servers, partitioning.known, count)).values())
