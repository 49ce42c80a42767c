"""A claimed job as a turn of its conversation: where the turn before ran, and where this one does. No I/O."""

from worker.interface import Route
from worker.queue.conversation import key_after
from worker.queue.layout import NAMED, WORKER_ID_LENGTH
from worker.queue.records import Claim
from worker.telemetry import metrics


class Turn:
    """Works out the homes to store for a job, from the `route` in which a pool notes its choice of server."""

    def __init__(self, claim: Claim) -> None:
        self._key = claim.conversation
        self._worker = claim.attempt[:WORKER_ID_LENGTH]
        self._last_worker = claim.home[:WORKER_ID_LENGTH]
        name = self._key if self._key.startswith(NAMED) else ""
        self.route = Route(name=name, last_server=claim.home[WORKER_ID_LENGTH:])
        self._stored_server = ""
        self._next_key = ""

    def end(self, answer: str) -> None:
        self._next_key = key_after(self._key, answer)
        if self._last_worker:
            is_same = (self.route.server or self._worker) == (self.route.last_server or self._last_worker)
            metrics.FOLLOW_UPS.labels("same" if is_same else "other").inc()

    def new_homes(self) -> dict[str, str]:
        """What the next write has to store, by key. The claim has stored the worker already.

        The server is stored as soon as it is known, for the sake of a reply that is cancelled or taken over.
        """
        if self.route.server == self._stored_server and not self._next_key:
            return {}
        self._stored_server = self.route.server
        return dict.fromkeys(filter(None, (self._key, self._next_key)), self._worker + self.route.server)
