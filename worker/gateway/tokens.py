"""Tokens as callers may see them. No I/O."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from worker.protocol import GeneratedTextResponse, ScoredToken, TokenResponse

MIN_LOGPROB = -9999.0


@dataclass(slots=True, kw_only=True)
class ShownToken:
    text: str
    logprob: float | None = None
    id: int = -1
    spelling: str | None = None
    """Of a special token, which adds no text."""
    top: tuple[ScoredToken, ...] = ()
    generated: bool = True
    """False for text that was held back, and belongs to earlier tokens."""
    is_last: bool = False


def as_number(logprob: float | None) -> float:
    """Clients want a float on every token, and JSON has no infinity."""
    return 0.0 if logprob is None else max(MIN_LOGPROB, logprob)


class TokenRedactor:
    """Feed it one reply's tokens, in order.

    A token's id and rivals spell out its own text. Where other text is shown in its place, a hook may
    have redacted it, so they are left out.
    """

    def __init__(self) -> None:
        self._is_plain = False

    def show(self, event: TokenResponse) -> list[ShownToken]:
        is_last = event.finish_reason not in (None, "tool_calls")
        if not event.generated:
            return [ShownToken(text=event.text, generated=False, is_last=is_last)] if event.text else []
        token = ShownToken(text=event.text, logprob=event.log_prob, is_last=is_last)
        if event.special:
            token.text, token.id = "", event.token_id
            token.spelling = event.text if event.raw_text is None else event.raw_text
            token.top = event.top_tokens
            return [ShownToken(text=event.text, generated=False), token] if event.text else [token]
        # Part of a character has no text to compare, so it is treated as the token before it was.
        if event.raw_text is not None or event.text:
            self._is_plain = event.raw_text is None
        if self._is_plain:
            token.id, token.top = event.token_id, event.top_tokens
        return [token]


@dataclass(kw_only=True)
class WholeReply:
    """A whole reply."""

    final: GeneratedTextResponse
    tokens: list[ShownToken] = field(default_factory=list)
    prompt: tuple[ScoredToken, ...] = ()

    @property
    def mean_logprob(self) -> float:
        known = [token.logprob for token in self.tokens if token.logprob is not None]
        return sum(known) / len(known) if known else -math.inf


def best_first(outcomes: Iterable[WholeReply]) -> list[WholeReply]:
    return sorted(outcomes, key=lambda outcome: outcome.mean_logprob, reverse=True)


def add_token(tokens: list[ShownToken], token: ShownToken) -> None:
    """Held-back text joins the token before it, so that the list has one item for each that was made."""
    if not token.generated and tokens and tokens[-1].spelling is None:
        tokens[-1].text += token.text
    else:
        tokens.append(token)
