"""Finds stop sequences in text that arrives in pieces. No I/O."""

from collections.abc import Sequence


class StopMatcher:
    """The stop that is completed first ends the text, however the text is split."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that can be shown now. Only what could still begin a stop is held back."""
        if self.stopped:
            return ""
        text = self._held + text
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = min((_start_of_prefix(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def feed_special(self, spelling: str) -> None:
        """A special token is never shown, so a stop that begins with one has to match at once."""
        if spelling and any(stop.startswith(spelling) for stop in self._stops):
            self.stopped = True

    def flush(self) -> str:
        """The held-back text, once no more will come."""
        held, self._held = self._held, ""
        return held


def _start_of_prefix(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0:
        if stop.startswith(text[start:]):
            return start
        start = text.find(stop[0], start + 1)
    return len(text)
