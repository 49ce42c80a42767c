"""Finds stop sequences in text that arrives in pieces. No I/O."""

from bisect import bisect_left
from collections.abc import Sequence


class StopMatcher:
    """Cuts a text at the first stop sequence to be completed, however the text is split into pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        """The stop sequence that ended the text."""
        self._stops = sorted(stops)
        self._first_characters = {stop[0] for stop in stops}
        self._longest = max(map(len, stops), default=0)
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def feed(self, text: str) -> str:
        """The text that can be shown now. Only what could still begin a stop is held back."""
        if self.stopped:
            return ""
        text = self._held + text
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.matched, self._held = text[start:end], ""
            return text[:start]
        # A place that fails here is let go for good, so the work stays in proportion to the text.
        safe = 0
        while safe < len(text) and not (
            text[safe] in self._first_characters and self._begins_stop(text, safe)
        ):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def feed_special(self, spelling: str) -> None:
        """Stop if a stop sequence begins with this special token. It is never shown, so it cannot be held."""
        if spelling and not self.stopped and self._begins_stop(spelling, 0):
            self.matched = self._stops[bisect_left(self._stops, spelling)]

    def flush(self) -> str:
        """The held-back text, once no more will come."""
        held, self._held = self._held, ""
        return held

    def _begins_stop(self, text: str, start: int) -> bool:
        if len(text) - start > self._longest:
            return False
        end = text[start:]
        index = bisect_left(self._stops, end)
        return index < len(self._stops) and self._stops[index].startswith(end)
