"""The part of the store that only a worker uses."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import NoReturn

from worker.queue import layout
from worker.queue.connection.servers import ScriptCall, Servers
from worker.queue.layout import ATTEMPT_ID_LENGTH, Queue
from worker.queue.records import Append, Claim, Heartbeat, Verdict
from worker.queue.store import MAX_REPLIES_PER_CALL, Callback, QueueStore, decoded, milliseconds

HOME_WAIT = 0.2
"""For how many seconds other workers pass over a job, so that it runs where its conversation last did."""
_ATTEMPT_NUMBERS = 2**40 - MAX_REPLIES_PER_CALL


class WorkerStore(QueueStore):
    """One model's queue, with the calls that only a worker makes. `offers` is what that worker meets."""

    def __init__(
        self,
        servers: Servers,
        model: str,
        worker: str,
        offers: str,
        lease: float,
        retention: float,
        queue: Queue | None = None,
    ) -> None:
        super().__init__(servers, queue or Queue.of_model(model), retention)
        self.lease = lease
        self._worker = worker
        self.elsewhere: int | None = None
        """How many jobs this worker holds in the model's other partitions, if there are any."""
        self._next_attempt = 0
        """An attempt's id is its worker's and this number. Both together are its fencing token."""
        self._common |= {"worker": worker, "model": model, "offers": offers, "lease": milliseconds(lease)}

    async def claim(self, free: int, spare: int, max_deaths: int) -> list[Claim]:
        """Take up to `free` jobs, and `spare` more of those that were handed over and have nowhere to go."""
        free = min(free, MAX_REPLIES_PER_CALL)
        spare = min(spare, MAX_REPLIES_PER_CALL - free)
        arguments = {
            "free": free,
            "spare": spare,
            "max_deaths": max_deaths,
            "elsewhere": self.elsewhere,
            "home_wait": milliseconds(HOME_WAIT),
            "first_attempt": self._next_attempt,
        }
        self._next_attempt = (self._next_attempt + free + spare) % _ATTEMPT_NUMBERS
        return [Claim(*row) for row in await self._run("claim", arguments, timeout=self.lease / 2)]

    async def give_up(self, claim: Claim, verdict: Verdict) -> None:
        """End a job without running it, if this worker still holds it."""
        arguments = {"id": claim.reply_id, "attempt": claim.attempt, "verdict": verdict}
        await self._run("end", arguments, [claim.reply_id])

    async def append(self, groups: Sequence[Sequence[Append]], *, durable: bool) -> list[int | Verdict]:
        """Add entries to logs, in one round trip with a command for each group.

        Returns for each log its length, `CLOSED`, its verdict, or `FENCED`.
        """
        calls = [self._append_call(group) for group in groups]
        answers = await self._servers.run_each("append", self.queue, calls, durable=durable)
        return list(chain(*decoded(answers)))

    def _append_call(self, appends: Sequence[Append]) -> ScriptCall:
        heads: list[object] = []
        entries: list[bytes] = []
        for it in appends:
            heads += (it.reply_id, it.attempt, it.before, len(it.entries), it.changes or False)
            entries += it.entries
        return self._call({"appends": heads}, [append.reply_id for append in appends], entries)

    async def heartbeat(
        self, activity: str, about: Mapping[str, object], false_deaths: Mapping[str, int]
    ) -> Heartbeat:
        """Renew the lease, and free the jobs of workers that are gone.

        `false_deaths` has the deaths that jobs had when this worker claimed them, for those that it lost only
        because it could not reach Redis.
        """
        server = (await self._servers.master(self.queue)).info.get("run_id", "")
        arguments = {
            "server": server,
            "activity": activity,
            "about": json.dumps(about),
            "false_deaths": false_deaths,
            "elsewhere": self.elsewhere,
        }
        answer = await self._run("heartbeat", arguments, timeout=self.lease / 2)
        jobs_wait, handed_over, peer, held, expected = answer
        replies = {member[:ATTEMPT_ID_LENGTH]: member[ATTEMPT_ID_LENGTH:] for member in held}
        return Heartbeat(bool(jobs_wait), handed_over, bool(peer), replies, expected)

    async def leave(self, *, failed: bool) -> int:
        """Sign off, and hand over the jobs that are still held. Returns how many live workers remain.

        If `failed`, that counts against those jobs.
        """
        return int(await self._run("leave", {"failed": failed}))

    async def listen_for_work(
        self, on_subscribed: Callback, on_notice: Callable[[str, str], None]
    ) -> NoReturn:
        """Call `on_notice` with an attempt and the verdict that ended it, or with neither when jobs wait.

        The subscription is also how other workers know that this process lives.
        """

        def hear(message: bytes) -> None:
            on_notice(message[:ATTEMPT_ID_LENGTH].decode(), message[ATTEMPT_ID_LENGTH:].decode())

        names = (layout.WORK_CHANNEL, layout.WORKER_CHANNEL + self._worker)
        channels = [self.queue.prefix + name for name in names]
        await self._servers.listen(self.queue, channels, on_subscribed, hear)
