"""Joins a chat server's continuation to the reply so far. No I/O."""

from dataclasses import replace

from worker.errors import InvalidRequest
from worker.interface import GenerateStreamRequest, StreamDetails, Token


class Continuation:
    """The reply so far, as a chat server is sent it, and a filter for what the server repeats of it.

    Send `thought` and `prefill` as the reply so far, and `feed` what comes back while `is_joining`.

    Chat templates trim a message, so trailing white space is left out, and dropped when the model writes
    it again. Some servers begin by echoing what they were sent, which is dropped too. A raw prompt needs
    none of this.
    """

    def __init__(self, request: GenerateStreamRequest, *, echoes: bool) -> None:
        """Prepare the request's continuation. With `echoes`, the server is known to echo."""
        self._request = request
        self.thought_is_in_prompt = True
        """Whether the server's template prints the thought. The backend sets it after a preview."""
        self.thought = "".join(token.text for token in request.reasoning).strip()
        self.prefill = request.generated_text.rstrip()
        self._in_thought = bool(request.reasoning) and not request.generated_text
        tokens = request.reasoning if self._in_thought else request.generated
        if isinstance(request.inputs, str):
            tokens = ()
        text = "".join(token.text for token in tokens)
        sent = text.rstrip()
        self._space = text[len(sent) :]
        self.rewound = next(
            (n for n, token in enumerate(reversed(tokens)) if token.text.strip()), len(tokens)
        )
        """How many tokens at the end were left out whole. The budget has to cover them again."""
        self._dropped = 0
        self._echoed = len(tokens) - self.rewound if echoes else 0

        # One token, or a pattern such as "hahaha", is more likely to go on than to be an echo.
        repetitive = sent in (sent * 2)[1:-1]
        could_go_on = repetitive or len(tokens) - self.rewound < 2
        self._echo = "" if could_go_on and not echoes else sent
        self._max_held_tokens = len(sent.encode(errors="replace"))
        self._held: list[Token] = []
        self._expects_answer = bool(text) and not self._in_thought

    @property
    def is_joining(self) -> bool:
        return bool(self._expects_answer or self._echo or self._space)

    def feed(self, token: Token) -> list[Token]:
        """The tokens that are now known to be new. Raises `InvalidRequest` if this is no continuation."""
        if token.reasoning != self._in_thought:
            if self._expects_answer:
                # Either the model began anew, or the server takes the rest of the answer for thoughts.
                raise InvalidRequest("The model server cannot continue a reply that had reasoning.")
            if not (self._in_thought and token.text):
                return [token]
            held, self._space = self.flush(), ""  # The thought is over.
            return [*held, token]
        if token.text:  # One without may be the hidden mark that opens reasoning.
            self._expects_answer = False
        self._held.append(token)
        if self._echo and self._echo.startswith(token.text) and len(self._held) <= self._max_held_tokens:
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
                    self._dropped += 1
                    continue
                self._space = ""
            new.append(token)
        return new

    def correct(self, details: StreamDetails, budget: int | None) -> None:
        """Take the reply so far out of the server's counts, and out of its finish reason."""
        written = details.generated_tokens - self._echoed
        if self._echoed and details.finish_reason == "length" and written < (budget or 0):
            details.finish_reason = "eos_token"
        details.generated_tokens = max(written - self._dropped, 0)
        request = self._request if self.thought_is_in_prompt else replace(self._request, reasoning=())
        details.prompt_tokens = request.prompt_tokens_in(details.prompt_tokens)
