"""A response's events as the numbered frames of one stream. No I/O."""

import zlib
from collections.abc import Iterable

from worker.errors import ChatWorkerError, ReplyDiverged
from worker.gateway.apis.responses.render import Head, ResponseRenderer
from worker.gateway.bodies import Json
from worker.gateway.errors import error_of
from worker.gateway.sse import frame
from worker.gateway.view import Update
from worker.protocol import ErrorResponse, ResetResponse


class ResponseStream:
    """Numbers a response's events from 0, and frames those above `after`.

    A failover of Redis can rewrite the log under a reader, which is no part of any log. The events are then
    made again from the start, and the stream goes on only if those that it had sent come out the same.
    """

    def __init__(self, head: Head, reply_id: str, *, after: int = -1, append_only: bool = False) -> None:
        self._after, self._append_only = after, append_only
        self.renderer = ResponseRenderer(head, reply_id, append_only=append_only)
        self._next = self._checksum = 0
        self._last_sent, self._sent_checksum = after, 0

    def opening(self) -> bytes:
        """The frames before those of any update. If they are not asked for, they come with the first."""
        return b"".join(self._frames(self.renderer.opening())) if self._next == 0 else b""

    def frames(self, update: Update) -> list[bytes]:
        """The frames for the next update. Raises `ReplyDiverged`.

        With `append_only`, a reply that fails before its first event raises its error, to get a status.
        """
        event, head = update.event, self.renderer.head
        if isinstance(event, ResetResponse) and event.from_start:
            self.renderer = ResponseRenderer(head, self.renderer.reply_id, append_only=self._append_only)
            self._next = self._checksum = 0
            return []
        if isinstance(event, ErrorResponse) and self._append_only and self._last_sent < 0:
            raise error_of(event)
        opening = self.renderer.opening() if self._next == 0 else ()
        frames = self._frames([*opening, *self.renderer.events(update)])
        if self.renderer.is_over and self._next <= self._last_sent != self._after:
            raise ReplyDiverged
        return frames

    def closing(self, ended_at: float | None) -> bytes:
        """The last frames, once the response is over."""
        return b"".join(self._frames(self.renderer.closing(ended_at)))

    def failure(self, error: ChatWorkerError, *, is_final: bool) -> bytes:
        """The last frames of a stream that cannot go on. With `is_final`, its response ends with it."""
        self.renderer.failure = error
        opening = self.opening() if self._last_sent < 0 else b""
        self._next = self._last_sent + 1
        error_event, failed = self.renderer.closing(None)
        return opening + b"".join(self._frames([error_event, failed] if is_final else [error_event]))

    def _frames(self, events: Iterable[Json]) -> list[bytes]:
        frames = []
        for event in events:
            number, self._next = self._next, self._next + 1
            if number <= self._after:
                continue
            event["sequence_number"] = number
            data = frame(event, name=event["type"])
            self._checksum = zlib.crc32(data, self._checksum)
            if number > self._last_sent:
                self._last_sent, self._sent_checksum = number, self._checksum
                frames.append(data)
            elif number == self._last_sent and self._checksum != self._sent_checksum:
                raise ReplyDiverged
        return frames
