"""From a pass's raw tokens to what may be shown. No I/O.

It depends on nothing but the tokens, so a worker that feeds it a log ends up where the last one was.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from worker.interface import Token
from worker.prompting.escaping import unescaped, unescaped_json
from worker.prompting.formats.responses import ResponseReader
from worker.protocol import UncheckedCall
from worker.reply.stops import StopMatcher

MAX_SENTENCE_CHARS = 400
_UP_TO_LAST_SENTENCE_END = re.compile(r".*(?:[.!?]\s|[\n\u3002\uff01\uff1f])", re.DOTALL)
_UP_TO_LAST_SPACE = re.compile(r".*\s|.*", re.DOTALL)


class OutputParser:
    """Splits a pass's tokens into answer, reasoning and calls, and ends the answer at a stop sequence.

    With `by_sentence` it lets text go in whole sentences, for hooks that need to see some context.
    With `muted` it shows no answer, because a constrained one is to follow. With `unescapes` it mends the
    markers that the model copies from a prompt in which they were broken.
    """

    def __init__(
        self,
        stops: Sequence[str],
        new_reader: Callable[[], ResponseReader] | None,
        *,
        by_sentence: bool,
        muted: bool = False,
        unescapes: bool = False,
    ) -> None:
        self.has_answered = False
        self._muted = muted
        self._unescapes = unescapes
        self._last_answer = ""
        self.is_thinking = False
        """The last token was part of reasoning that the reader found in the text."""
        self.ended = False
        """No further token is wanted."""
        self._stops = StopMatcher(stops) if stops else None
        self._reader = new_reader() if new_reader else None
        self._sentences = (_Sentences(), _Sentences()) if by_sentence else None

    @property
    def stop_sequence(self) -> str | None:
        """The one that has ended the pass, if any has."""
        return self._stops.matched if self._stops else None

    def calls(self, from_server: Sequence[UncheckedCall]) -> list[UncheckedCall]:
        """The calls that a server has read, and those in the text. Call `finish` first."""
        calls = [*from_server, *(self._reader.calls if self._reader else ())]
        return (
            [replace(it, arguments=unescaped_json(it.arguments)) for it in calls]
            if self._unescapes
            else calls
        )

    def feed(self, token: Token) -> tuple[str, str]:
        """The answer and the reasoning that can be shown now."""
        is_answer = True
        if token.reasoning:
            answer, reasoning = "", token.text
        elif self._reader is None:
            answer, reasoning = "" if token.special else token.text, ""
        else:
            reader, was_thinking = self._reader, self._reader.is_thinking
            answer, reasoning = reader.feed(token.text, special=token.special)
            self.ended, self.is_thinking = reader.done, was_thinking or reader.is_thinking or bool(reasoning)
            is_answer = not (self.is_thinking or reader.is_calling or self._muted)
            answer = "" if self._muted else answer
        answer = self._mended(answer)
        if self._stops is not None:
            answer = self._stops.feed(answer)
            if token.special and is_answer:
                self._stops.feed_special(token.text)
            if self._stops.stopped:
                self.ended = True
        if self._sentences is not None:
            is_over = bool(answer) or (self._reader is not None and self._reader.is_calling)
            return self._sentences[0].feed(answer), self._sentences[1].feed(reasoning, last=is_over)
        return answer, reasoning

    def finish(self) -> tuple[str, str]:
        """The answer and the reasoning that were held back, once no more tokens will come."""
        answer, reasoning = self._reader.finish() if self._reader else ("", "")
        answer = "" if self._muted else self._mended(answer)
        if self._stops is not None:
            answer = self._stops.feed(answer) + self._stops.flush()
        if self._sentences is not None:
            return self._sentences[0].feed(answer, last=True), self._sentences[1].feed(reasoning, last=True)
        return answer, reasoning

    def _mended(self, answer: str) -> str:
        self.has_answered = self.has_answered or bool(answer.strip())
        if not (self._unescapes and answer):
            return answer
        before, self._last_answer = self._last_answer, answer
        return unescaped(answer, before)


class _Sentences:
    """Holds text back until its sentence is whole."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, text: str, *, last: bool = False) -> str:
        text = self._held + text
        whole = _UP_TO_LAST_SENTENCE_END.match(text)
        if whole is None and len(text) > MAX_SENTENCE_CHARS:
            whole = _UP_TO_LAST_SPACE.match(text)
        end = whole.end() if whole else 0
        if last:
            end = len(text)
        self._held = text[end:]
        return text[:end]
