"""Which work may start, and when the socket may close without losing any.

The protocol can neither pause dispatch nor refuse a job. Closing the socket aborts what has begun to
stream and requeues the rest, but the server loses one requeued message if the connection had a free
slot, and loses finished replies that it has not read yet. So to wind down:

1. Finish what has started, and hold what arrives.
2. Stay silent until the server pings, which it does only when it has caught up.
3. Close if no slot is taken, or every slot. Otherwise serve what is held, and begin again.
"""

from worker.protocol import JsonObject


class Ledger:
    """One connection's open requests: those held back, and those started. It has no clock or socket."""

    def __init__(self, slots: int) -> None:
        self.winding_down = False
        self.held: dict[str, JsonObject] = {}
        self.started: set[str] = set()
        self._slots = slots
        # How many of the oldest held requests must be served in spite of winding down.
        self._due = 0

    def __contains__(self, request_id: str) -> bool:
        return request_id in self.held or request_id in self.started

    @property
    def can_start(self) -> bool:
        return bool(self._due if self.winding_down else self.held)

    def arrive(self, request_id: str, work: JsonObject) -> None:
        self.held[request_id] = work

    def start(self) -> tuple[str, JsonObject]:
        """Starts the oldest held request, and returns its id and frame. Check `can_start` first."""
        request_id = next(iter(self.held))
        self._due = max(self._due - 1, 0)
        self.started.add(request_id)
        return request_id, self.held.pop(request_id)

    def finish(self, request_id: str) -> None:
        self.started.remove(request_id)

    def caught_up(self) -> bool:
        """Notes that the server has read all that we sent, and returns whether to close now.

        If not, check `can_start` again.
        """
        if not self.winding_down or self.started:
            return False
        if not self.held or len(self.held) >= self._slots:
            return True
        self._due = len(self.held)
        return False
