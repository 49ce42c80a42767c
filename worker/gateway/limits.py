"""The limits of a key and of its users, what a request needs of them, and how a caller is told. No I/O."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import to_json

from worker.errors import ChatWorkerError, TooManyOpenReplies
from worker.gateway.errors import RateLimited
from worker.interface import IMAGE_TOKENS_GUESS
from worker.protocol import WorkRequest, media_of
from worker.queue.ledger import WINDOW_SECONDS, Balance, Ceiling, Slot, Window

DEFAULT_REPLY_TOKENS = 4096
"""The limit for a reply under a budget of tokens, where neither its request nor the operator gives one."""
MAX_RETRY_SECONDS = 60
"""Clients are told not to retry by themselves if they would have to wait longer."""

_LIKELY_BYTES_PER_TOKEN, _DENSE_BYTES_PER_TOKEN = 4, 2
# Allowances for what only a worker knows, in tokens.
_TEMPLATE_TOKENS, _TOKENS_PER_MESSAGE, _TOOL_INSTRUCTION_TOKENS = 32, 8, 256
_TOKENS_PER_ATTACHMENT, _TOKENS_PER_ROUND = 4096, 1024
_WINDOWS: dict[str, Window] = {
    "requests_per_minute": "minute",
    "tokens_per_minute": "minute",
    "tokens_per_day": "day",
}


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a number, or leave it out for no limit")
    return value


Amount = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=0, le=10**13)]


class Rates(BaseModel):
    """How much a key, or a user, may use. `None` is no limit."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    requests_per_minute: Amount | None = None
    tokens_per_minute: Amount | None = None
    tokens_per_day: Amount | None = None


class UserLimits(Rates):
    """What holds for each `user` of a key."""

    max_open: Amount | None = None


class Estimate(NamedTuple):
    """The tokens of replies that run to their end, for three guesses at their prompt."""

    most: int
    """If each byte is a token, and the workers' tools take all their rounds."""
    cautious: int
    """With dense text, such as code or JSON, in a long template."""
    likely: int
    """With ordinary text."""


class Demand(NamedTuple):
    """What a request asks of the limits."""

    requests: int
    replies: int
    tokens: Estimate


class Limit(NamedTuple):
    """One limit of a key, or of a user."""

    name: str
    of_user: bool
    amount: int

    @property
    def counts_tokens(self) -> bool:
        return self.name.startswith("tokens")

    def need(self, demand: Demand) -> int:
        """How much of it has to be free."""
        if not self.counts_tokens:
            return demand.replies if self.name == "max_open" else demand.requests
        most, cautious, likely = demand.tokens
        # By `most` alone, a long prompt would be refused for good by a budget in which it fits. A request
        # that is taken on less reserves over half of the budget, so only one of them is open at a time.
        return min(most, max(self.amount // 2, min(cautious, self.amount), likely))

    def ceiling(self, demand: Demand) -> Ceiling:
        return Ceiling(self.name, self.of_user, self.amount - self.need(demand))


def limits_in(rates: Rates | None, *, of_user: bool) -> Iterator[Limit]:
    for name in UserLimits.model_fields if of_user else Rates.model_fields:
        if (amount := getattr(rates, name, None)) is not None:
            yield Limit(name, of_user, amount)


def default_reply_tokens(limits: Sequence[Limit], configured: int | None, replies: int) -> int | None:
    """The limit for each reply to a request that gives none. `configured` is the operator's, if it fits.

    It never depends on what is left, so that a repeat of a request is the same request.
    """
    smallest = min((limit.amount for limit in limits if limit.counts_tokens), default=None)
    if smallest is None or (configured is not None and configured * replies < smallest):
        return configured
    return max(min(DEFAULT_REPLY_TOKENS, smallest // 4 // replies), 1)


def tokens_of(request: WorkRequest) -> Estimate:
    """The tokens of one reply to a request."""
    parameters, chat = request.parameters, request.input
    if parameters.count_only:
        return Estimate(0, 0, 0)
    if isinstance(chat, str):
        size, allowance = len(chat.encode()), _TOKENS_PER_MESSAGE
    else:
        texts = [it for message in chat for it in (message.content, message.reasoning)]
        data: list[object] = [message.tool_calls for message in chat]
        data += [parameters.tools, parameters.grammar, parameters.chat_template_kwargs]
        size = sum(len(text.encode()) for text in (*texts, parameters.tool_prompt or ""))
        size += sum(len(to_json(it)) for it in data if it)
        allowance = _TEMPLATE_TOKENS + _TOKENS_PER_MESSAGE * len(chat)
    attachments = len(media_of(chat))
    allowance += attachments * _TOKENS_PER_ATTACHMENT + (_TOOL_INSTRUCTION_TOKENS if parameters.tools else 0)
    passes = 1
    if parameters.plugins:  # Each round of calls is followed by a pass that reads the prompt again.
        passes, allowance = parameters.plugin_max_depth + 1, allowance + _TOKENS_PER_ROUND
    completion = parameters.sampling_parameters.max_new_tokens
    return Estimate(
        most=passes * (size + allowance) + completion,
        cautious=math.ceil(size / _DENSE_BYTES_PER_TOKEN) + allowance + completion,
        likely=math.ceil(size / _LIKELY_BYTES_PER_TOKEN) + attachments * IMAGE_TOKENS_GUESS + completion,
    )


class Standing:
    """A limit beside the balance that it applies to."""

    def __init__(self, limit: Limit, balance: Balance) -> None:
        self.limit = limit
        self._slots = balance.used[_WINDOWS[limit.name]] if limit.name in _WINDOWS else ()
        self._used = sum(map(self._amount_in, self._slots))
        held = {"max_open": balance.open_replies, "requests_per_minute": 0}
        self.remaining = max(limit.amount - self._used - held.get(limit.name, balance.reserved_tokens), 0)

    def wait_for(self, need: int) -> float:
        """Seconds until so much is free, if the open replies use nothing. Infinite if it never is."""
        wait, excess = 0.0, self._used + need - self.limit.amount
        for slot in self._slots:
            if excess > 0:
                wait, excess = slot.seconds_left, excess - self._amount_in(slot)
        return math.inf if excess > 0 else wait

    def headers(self) -> dict[str, str]:
        """As OpenAI sends them."""
        kind = "Tokens" if self.limit.counts_tokens else "Requests"
        return {
            f"X-RateLimit-Limit-{kind}": str(self.limit.amount),
            f"X-RateLimit-Remaining-{kind}": str(self.remaining),
            f"X-RateLimit-Reset-{kind}": _duration(self.wait_for(self.limit.amount)),
        }

    def _amount_in(self, slot: Slot) -> int:
        return slot.prompt_tokens + slot.completion_tokens if self.limit.counts_tokens else slot.requests


def rate_limit_headers(standings: Sequence[Standing]) -> dict[str, str]:
    """The headers for the limit on requests, and the one on tokens, of which the least is left."""
    headers: dict[str, str] = {}
    for standing in sorted(standings, key=lambda it: it.remaining, reverse=True):
        if standing.limit.name in _WINDOWS:
            headers |= standing.headers()
    return headers


class Refusal(Exception):
    """A request does not fit. Of the limits that are in its way, this is about the last to make room."""

    def __init__(self, standings: Sequence[Standing], demand: Demand) -> None:
        short = [it for it in standings if it.remaining < it.limit.need(demand)]
        self._standing = max(short, key=lambda it: it.wait_for(it.limit.need(demand)))
        self._need = self._standing.limit.need(demand)
        self._wait = self._standing.wait_for(self._need)

    @property
    def is_for_open_replies(self) -> bool:
        """Whether the request could fit as soon as some open replies have ended."""
        return self._wait == 0

    def headers(self) -> dict[str, str]:
        window = _WINDOWS.get(self._standing.limit.name)
        wait = min(self._wait, WINDOW_SECONDS[window or "minute"])
        return (self._standing.headers() if window else {}) | {"Retry-After": str(max(math.ceil(wait), 1))}

    def error(self) -> ChatWorkerError:
        limit, left = self._standing.limit, self._standing.remaining
        about = f"The {'user' if limit.of_user else 'key'}'s {limit.name} is {limit.amount}"
        if self._wait == math.inf:
            advice = " Shorten the input, or ask for fewer tokens." if limit.counts_tokens else ""
            message = f"{about}, and this request alone needs {self._need}.{advice}"
        else:
            when = f"in {_duration(self._wait)}" if self._wait else "when an open reply has ended"
            message = (
                f"{about}, of which {left} are left, and this request needs {self._need}. Try again {when}."
            )
        error = (TooManyOpenReplies if limit.name == "max_open" else RateLimited)(message)
        error.retryable = self._wait <= MAX_RETRY_SECONDS
        return error


def _duration(seconds: float) -> str:
    """Such as `59s`, `6m0s` or `23h5m1s`."""
    minutes, rest = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes}m{rest}s"
    return f"{minutes}m{rest}s" if minutes else f"{rest}s"
