"""Reads tokens and tool calls from the chunks of a chat or completions stream. No I/O."""

import json
from dataclasses import dataclass, field

from worker.backends.remote.errors import GIVEN_UP, UNFINISHED
from worker.backends.remote.values import Json, count, finite, malformed, string, token_id
from worker.errors import BackendError, Refusal, StreamBroken, UnsupportedOption
from worker.interface import StreamDetails, Token
from worker.protocol import ScoredToken, UncheckedCall

# Some servers hold neither reasoning nor tool calls to the budget, so they have a bound of their own.
MAX_UNBUDGETED_CHARS = 2**23
_CHARS_PER_CHUNK = 32
MAX_TOOL_CALLS = 256

_ENDED = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "function_call")
_CUT_SHORT = ("length", "max_tokens", "model_length", "repetition")


@dataclass(slots=True)
class _Call:
    """A tool call whose pieces are still arriving."""

    id: object
    name: str = ""
    arguments: list[str] = field(default_factory=list)

    def finished(self) -> UncheckedCall:
        return UncheckedCall(name=self.name, arguments="".join(self.arguments) or "{}")


class ChunkReader:
    """The reader of one stream: `feed` it the chunks, then take `details`. Raises `BackendError`."""

    def __init__(self, *, logprobs: bool = False, top_n: int = 0) -> None:
        self.finish_reason: object = None
        self._owes_logprobs = logprobs or top_n > 0
        self._top_n = top_n
        self.tokens = 0
        self._unbudgeted_size = 0
        self._usage: Json = {}
        self._calls: list[_Call] = []
        self._call_at: dict[object, _Call] = {}

    def feed(self, chunk: Json) -> list[Token] | None:
        """The chunk's tokens, or `None` if it shows no progress. Part of a tool call gives `[]`."""
        try:
            if usage := chunk.get("usage"):
                self._usage = {**usage}
            if choices := chunk.get("choices"):
                return self._read(choices[0])
        except (AttributeError, LookupError, TypeError):
            raise malformed() from None
        if choices is None and not usage:
            raise malformed()
        return None

    def details(self, *, done: bool) -> StreamDetails:
        """How the stream ended. With `done` it had `[DONE]`, which is all that TGI sends after a call."""
        reason = self.finish_reason or ("tool_calls" if done and self._calls else None)
        if reason is None:
            raise StreamBroken(UNFINISHED)
        if reason == "content_filter":
            raise Refusal("The model server's content filter ended the reply.")
        if reason not in _ENDED and reason not in _CUT_SHORT:
            raise StreamBroken(GIVEN_UP)
        details = StreamDetails(
            finish_reason="eos_token" if reason in _ENDED else "length",
            generated_tokens=count(self._usage.get("completion_tokens")) or self.tokens,
            prompt_tokens=count(self._usage.get("prompt_tokens")),
        )
        if self._calls and reason in _ENDED:
            details.finish_reason = "tool_calls"
            details.tool_calls = tuple(call.finished() for call in self._calls)
        return details

    def _read(self, choice: Json) -> list[Token] | None:
        if reason := choice.get("finish_reason"):
            self.finish_reason = reason
        tokens: list[Token] = []
        calls: list[Json] = []
        if (delta := choice.get("delta")) is None:
            text = choice.get("text")
        else:
            text = delta.get("content") or delta.get("refusal")
            # Servers that are between the two names send the same text under both.
            if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                self._spend(string(thought))
                tokens.append(Token(text=thought, reasoning=True))
            calls = delta.get("tool_calls") or []
            for part in calls:
                self._add_to_call(part)

        if text or not (tokens or calls):
            logprobs, ids = choice.get("logprobs"), choice.get("token_ids")
            if logprobs or ids:
                tokens += self._split(string(text or ""), logprobs, ids or ())
            elif text:
                tokens.append(Token(text=string(text)))
            if text and self._owes_logprobs:
                if not logprobs:
                    raise UnsupportedOption("the model server sent none", field="logprobs")
                self._owes_logprobs = False
            if text and delta is None and reason == "eos_token":
                tokens[-1].special = True  # TGI's completions spell out the end token.
        if not (tokens or calls):
            return None
        self.tokens += max(len(tokens), 1)
        return tokens

    def _split(self, text: str, logprobs: Json | None, ids: list[int] | tuple[()]) -> list[Token]:
        """A token for each that the chunk accounts for, whose texts add up to the chunk's."""
        tokens = self._scored(logprobs) if logprobs else []
        if ids and not tokens:
            tokens = [Token(text="") for _ in ids]
        if len(ids) == len(tokens):
            for token, number in zip(tokens, ids, strict=True):
                token.id = token_id(number)
        if not tokens:
            return [Token(text=text)] if text else []
        if "".join(token.text for token in tokens) != text:
            # Pieces of a character, or text that the server held back.
            for token in tokens:
                token.text = ""
            tokens[-1].text = text
        return tokens

    def _scored(self, logprobs: Json) -> list[Token]:
        entries = logprobs.get("content") or []
        if spellings := logprobs.get("tokens"):  # The completions route's older form.
            tops = logprobs.get("top_logprobs") or [None] * len(spellings)
            entries = [
                {
                    "token": spelling,
                    "logprob": logprob,
                    "top_logprobs": [{"token": key, "logprob": value} for key, value in (top or {}).items()],
                }
                for spelling, logprob, top in zip(spellings, logprobs["token_logprobs"], tops, strict=False)
            ]
        return [
            Token(
                text=string(entry["token"]),
                logprob=finite(entry.get("logprob")),
                id=token_id(entry.get("id")),
                top=self._likeliest(entry.get("top_logprobs") or []),
            )
            for entry in entries
        ]

    def _likeliest(self, entries: list[Json]) -> tuple[ScoredToken, ...]:
        if not self._top_n:
            return ()
        scored = [
            ScoredToken(text=string(entry["token"]), log_prob=logprob, token_id=token_id(entry.get("id")))
            for entry in entries
            if (logprob := finite(entry.get("logprob"))) is not None
        ]
        return tuple(sorted(scored, key=lambda token: -(token.log_prob or 0))[: self._top_n])

    def _add_to_call(self, part: Json) -> None:
        function = part.get("function") or {}
        name, arguments = string(function.get("name") or ""), function.get("arguments") or ""
        index, call_id = count(part.get("index")), string(part.get("id") or "")
        call = self._call_at.get(index)
        # Servers that send each call whole may give them all one index, or none.
        if call is None or (name and call.name and call_id and call_id != call.id):
            if len(self._calls) == MAX_TOOL_CALLS:
                raise BackendError(f"The model server sent more than {MAX_TOOL_CALLS} tool calls.")
            call = self._call_at[index] = _Call(call_id)
            self._calls.append(call)
        call.name = call.name or name
        call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        self._spend(call_id + name + call.arguments[-1])

    def _spend(self, text: str) -> None:
        self._unbudgeted_size += len(text) + _CHARS_PER_CHUNK
        if self._unbudgeted_size > MAX_UNBUDGETED_CHARS:
            raise BackendError("The model server sent reasoning or tool calls without end.")
