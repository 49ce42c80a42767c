"""Server-sent events, parsed from bytes in whatever pieces they arrive."""

from codecs import BOM_UTF8
from dataclasses import dataclass

from worker.errors import BackendError

# A final event repeats the whole reply, escaped.
MAX_EVENT_BYTES = 4 * 2**20
_LF, _CR = b"\n\r"


class EventTooLarge(BackendError):
    """The server sent an event beyond the limit, so the stream cannot be read on."""


@dataclass(slots=True)
class ServerSentEvent:
    """One event of a stream."""

    fields: dict[str, str]
    """Every field, standard or not: some servers report a failure in one named `error`."""

    @property
    def name(self) -> str:
        return self.fields.get("event") or "message"

    @property
    def data(self) -> str | None:
        return self.fields.get("data")


class SseParser:
    """The parser of one stream. An event that the stream's end cuts short is never returned."""

    def __init__(self, *, max_event_bytes: int = MAX_EVENT_BYTES) -> None:
        self._max_event_bytes = max_event_bytes
        self._partial_line = bytearray()
        self._fields: dict[str, list[str]] = {}
        self._field_bytes = 0
        self._at_start = True
        self._after_cr = False
        self._between_events = False

    def feed(self, chunk: bytes) -> list[ServerSentEvent]:
        """The events that this chunk completes. Raises `EventTooLarge`, which ends the stream."""
        events = []
        blocks = chunk.split(b"\n\n")
        rest = blocks.pop()
        for block in blocks:
            # Nearly every event of a token stream is one line.
            if (
                self._between_events
                and block.startswith(b"data:")
                and len(block) <= self._max_event_bytes
                and _LF not in block
                and _CR not in block
            ):
                events.append(ServerSentEvent({"data": block[5:].decode(errors="replace").removeprefix(" ")}))
            else:
                events += self._feed_lines(block + b"\n\n")
        return events + self._feed_lines(rest) if rest else events

    def _feed_lines(self, chunk: bytes) -> list[ServerSentEvent]:
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")

        events = []
        # Unlike text, bytes split only at CR and LF, so U+2028 and its kind stay inside their line.
        for piece in chunk.splitlines(keepends=True):
            line = piece.rstrip(b"\r\n")
            if self._field_bytes + len(self._partial_line) + len(line) > self._max_event_bytes:
                raise EventTooLarge(f"The server sent an event of more than {self._max_event_bytes} bytes.")
            if len(line) == len(piece):
                self._partial_line += line
                break
            if self._partial_line:
                line = bytes(self._partial_line) + line
                self._partial_line.clear()
            if self._at_start:
                line = line.removeprefix(BOM_UTF8)
                self._at_start = False
            if line:
                self._add_field(line)
            elif self._fields:
                events.append(self._take_event())
        self._between_events = not (self._partial_line or self._fields or self._after_cr or self._at_start)
        return events

    def _add_field(self, line: bytes) -> None:
        name, _, value = line.decode(errors="replace").partition(":")
        if name:  # Otherwise a comment, and keep-alives must not add up to an oversized event.
            self._fields.setdefault(name, []).append(value.removeprefix(" "))
            self._field_bytes += len(line)

    def _take_event(self) -> ServerSentEvent:
        fields = {
            name: values[-1] if name in ("event", "id", "retry") else "\n".join(values)
            for name, values in self._fields.items()
        }
        self._fields.clear()
        self._field_bytes = 0
        return ServerSentEvent(fields)
