"""Joins a chat server's continuation to the reply so far."""

from collections.abc import Sequence

from worker.errors import InvalidRequest
from worker.interface import Token


class Continuation:
    """Send `prefill` as the reply so far, and pass what comes back through `feed` while `open`.

    Chat templates trim a message, so trailing white space is left out of the prefill, and dropped
    when the model writes it again. Some servers begin by echoing the prefill, which is dropped too.
    """

    def __init__(self, generated: Sequence[Token], *, echoes: bool = False) -> None:
        """`echoes`: this server always does, so there is no need to guess."""
        text = "".join(token.text for token in generated)
        self.prefill = text.rstrip()
        self._space = text[len(self.prefill) :]
        self.rewound = next(
            (n for n, token in enumerate(reversed(generated)) if token.text.strip()), len(generated)
        )
        """How many tokens at the end were left out whole. The budget has to cover them again."""
        self.dropped = 0
        """How many tokens the model wrote again."""

        # One token, or a pattern such as "hahaha", is more likely to go on than to be an echo.
        repetitive = self.prefill in (self.prefill * 2)[1:-1]
        could_go_on = repetitive or len(generated) - self.rewound < 2
        self._echo = "" if could_go_on and not echoes else self.prefill
        self._most_held = len(self.prefill.encode(errors="replace"))
        self._held: list[Token] = []
        self._expects_answer = bool(text)

    @property
    def open(self) -> bool:
        return bool(self._expects_answer or self._echo or self._space)

    def feed(self, token: Token) -> list[Token]:
        """The tokens that are now known to be new. Raises `InvalidRequest` if this is no continuation."""
        if token.reasoning:
            if self._expects_answer:
                # Either the model began anew, or the server takes the rest of the answer for thoughts.
                raise InvalidRequest("The model server cannot continue a reply that had reasoning.")
            return [token]
        if token.text:  # One without may be the hidden mark that opens reasoning.
            self._expects_answer = False
        self._held.append(token)
        if self._echo and self._echo.startswith(token.text) and len(self._held) <= self._most_held:
            self._echo = self._echo[len(token.text) :]
            if not self._echo:
                self._held.clear()
            return []
        if self._echo and token.text.startswith(self._echo):
            token.text = token.text[len(self._echo) :]
            self._held = [token]
        return self.flush()

    def flush(self) -> list[Token]:
        """What was held as a possible echo. Call it at the stream's end too."""
        held, self._held, self._echo = self._held, [], ""
        new = []
        for token in held:
            if self._space and token.text:
                while self._space and token.text.startswith(self._space[0]):
                    token.text, self._space = token.text[1:], self._space[1:]
                if not token.text:
                    self.dropped += 1
                    continue
                self._space = ""
            new.append(token)
        return new
