"""Turns the webui's snapshots of the whole text into deltas. No I/O."""

from collections.abc import Sequence

from worker.errors import BackendError, StreamBroken


class Snapshots:
    """The snapshots of one reply. Each begins with the prompt, and is decoded afresh."""

    def __init__(self, prompt: str) -> None:
        self._prompt = prompt
        self.text = ""
        """The reply in the last snapshot."""
        self._token_starts: set[int] = set()

    def feed(self, snapshot: str) -> str:
        """The text that is new. Raises `BackendError`."""
        if not snapshot.startswith(self._prompt):
            raise BackendError("The Gradio app's answer is not the webui's: check the worker's fn_index.")
        # An unfinished character shows as U+FFFD until its last token comes.
        text = snapshot[len(self._prompt) :].rstrip("\ufffd")
        start = len(self.text) if text.startswith(self.text) else self._find_end_of_known(text)
        self.text, new = text, text[start:]
        self._token_starts.update((start, len(text) - len(new.lstrip())))
        return new

    def rest_of_stop(self, stops: Sequence[str]) -> str:
        """What is missing from a stop that the text ends in, since the webui omits a stop's last token."""
        begun = [
            (length, stop[length:])
            for stop in stops
            for length in range(1, len(stop))
            if len(self.text) - length in self._token_starts and self.text.endswith(stop[:length])
        ]
        return max(begun)[1] if begun else ""

    def _find_end_of_known(self, text: str) -> int:
        """Where the known text ends, if the tokenizer has tidied its spaces: "do n" can become "don't"."""
        position = 0
        for char in self.text.replace(" ", ""):
            while text.startswith(" ", position):
                position += 1
            if not text.startswith(char, position):
                raise StreamBroken("The model server changed text that it had already sent.")
            position += 1
        keeps_last_space = self.text.endswith(" ") and text.startswith(" ", position)
        return position + 1 if keeps_last_space else position
