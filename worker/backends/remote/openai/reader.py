"""Reads tokens and tool calls from the chunks of a chat or completions stream. No I/O."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from worker.backends.remote.errors import GIVEN_UP, UNFINISHED
from worker.backends.remote.openai import server_data
from worker.backends.remote.openai.dialect import Dialect
from worker.backends.remote.values import Json, count, finite, malformed, section, string, token_id
from worker.errors import BackendError, ContentFiltered, StreamBroken, UnsupportedOption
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

    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    attached: list[Json] = field(default_factory=list)

    def finished(self, throwaway_ids: str) -> UncheckedCall:
        attached = server_data.assemble(self.attached)
        if server_data.call_id({"id": self.id}) and not re.fullmatch(throwaway_ids, self.id):
            attached["id"] = self.id
        return UncheckedCall(name=self.name, arguments="".join(self.arguments) or "{}", server_data=attached)


class ChunkReader:
    """The reader of one stream: `feed` it the chunks, then take `details`. Raises `BackendError`."""

    def __init__(self, *, logprobs: bool = False, top_n: int = 0) -> None:
        self.finish_reason: object = None
        self.has_begun = False
        """The server has sent a token, or part of a call."""
        self.reasoning_field: str | None = None
        """The name under which the server sent reasoning."""
        self._owes_logprobs = logprobs or top_n > 0
        self._top_n = top_n
        self._tokens = 0
        self._was_thinking = False
        self._unbudgeted_size = 0
        self._usage: Json = {}
        self._attached: list[Json] = []
        self._calls: list[_Call] = []
        self._call_at: dict[object, _Call] = {}

    def feed(self, chunk: Json) -> list[Token] | None:
        """The chunk's tokens, or `None` if it shows no progress. Part of a tool call gives `[]`."""
        try:
            if usage := chunk.get("usage"):
                self._usage = {**usage}
            if choices := chunk.get("choices"):
                return self._read(choices[0])
        except (AttributeError, LookupError, TypeError, ValueError):
            raise malformed() from None
        if choices is None and not usage:
            raise malformed()
        return None

    def details(self, *, done: bool, dialect: Dialect) -> StreamDetails:
        """How the stream ended. With `done` it had `[DONE]`, which is all that TGI sends after a call."""
        reason = self.finish_reason or ("tool_calls" if done and self._calls else None)
        if reason is None:
            raise StreamBroken(UNFINISHED)
        if reason == "content_filter":
            raise ContentFiltered
        if reason not in _ENDED and reason not in _CUT_SHORT:
            raise StreamBroken(GIVEN_UP)
        details = self._counted("eos_token" if reason in _ENDED else "length")
        attached = server_data.assemble(self._attached)
        if self._calls and reason in _ENDED:
            details.finish_reason = "tool_calls"
            details.tool_calls = tuple(call.finished(dialect.throwaway_ids) for call in self._calls)
            # The worker that goes on after the calls may not have seen this server reason yet.
            if dialect.is_hosted and self.reasoning_field not in (None, "reasoning_content"):
                attached["reasoning_field"] = self.reasoning_field
        details.server_data = attached or None
        return details

    def _counted(self, reason: Literal["eos_token", "length"]) -> StreamDetails:
        usage = self._usage
        prompt, completion = count(usage.get("prompt_tokens")), count(usage.get("completion_tokens"))
        # OpenAI's place for a count comes first, and then the one that some servers have for it instead.
        reasoning = count((usage | section(usage, "completion_tokens_details")).get("reasoning_tokens"))
        cached = section(usage, "prompt_tokens_details").get(
            "cached_tokens", usage.get("prompt_cache_hit_tokens")
        )
        if reasoning and usage.get("total_tokens") == (prompt or 0) + (completion or 0) + reasoning:
            completion = (completion or 0) + reasoning  # This server counts reasoning apart.
        return StreamDetails(
            finish_reason=reason,
            generated_tokens=completion or self._tokens,
            prompt_tokens=prompt,
            cached_tokens=count(cached),
            reasoning_tokens=reasoning,
        )

    def _read(self, choice: Json) -> list[Token] | None:
        if reason := choice.get("finish_reason"):
            self.finish_reason = reason
        logprobs, ids = choice.get("logprobs"), choice.get("token_ids") or ()
        thought, has_more = "", False
        if (delta := choice.get("delta")) is None:
            text = choice.get("text")
        else:
            text = delta.get("content")
            # Nearly every delta is some text and nothing else.
            if len(delta) > 1 or type(text) is not str:
                text, thought, has_more = self._read_delta(delta)

        tokens = self._thought_tokens(thought, () if text else ids) if thought else []
        if text or not (thought or has_more):
            if logprobs or ids:
                tokens += self._split(
                    string(text or ""), logprobs, ids[1:] if thought and not logprobs else ids
                )
            elif text:
                tokens.append(Token(text=string(text)))
            if text and self._owes_logprobs:
                self._check_logprobs(logprobs)
            if text and delta is None and reason == "eos_token":
                tokens[-1].special = True  # TGI's completions spell out the end token.
        if not (tokens or has_more):
            return None
        self._tokens += len(tokens) or len(ids) or 1
        self.has_begun = True
        return tokens

    def _read_delta(self, delta: Json) -> tuple[object, str, bool]:
        """The delta's answer, its reasoning, and whether it also has part of a call or opaque data."""
        text, thought = delta.get("content") or delta.get("refusal"), ""
        if isinstance(text, list):
            thought = "".join(_text_of(part["thinking"]) for part in text if part.get("type") == "thinking")
            text, self.reasoning_field = _text_of(text), "thinking" if thought else self.reasoning_field
        # Servers that are between the two names send the same text under both.
        if name := next((name for name in ("reasoning_content", "reasoning") if delta.get(name)), None):
            thought, self.reasoning_field = string(delta[name]), name
        for part in delta.get("tool_calls") or ():
            self._add_to_call(part)
        attached = server_data.of_turn(delta)
        self._keep(self._attached, attached)
        return text, thought, bool(delta.get("tool_calls") or attached)

    def _thought_tokens(self, thought: str, ids: Sequence[int]) -> list[Token]:
        self._spend(thought)
        self._was_thinking = True
        tokens = self._split(thought, None, ids)
        for token in tokens:
            token.reasoning = True
        return tokens

    def _check_logprobs(self, logprobs: object) -> None:
        if logprobs:
            self._owes_logprobs = False
        elif not self._was_thinking:  # Ollama sends none with the first text after a thought.
            raise UnsupportedOption("the model server sent none", field="logprobs")
        self._was_thinking = False

    def _split(self, text: str, logprobs: Json | None, ids: Sequence[int]) -> list[Token]:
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
        call.id = call.id or call_id
        self._spend(call_id + name + call.arguments[-1])
        self._keep(call.attached, server_data.of_call(part))

    def _keep(self, pieces: list[Json], attached: Json) -> None:
        if attached:
            self._spend(json.dumps(attached, allow_nan=False, ensure_ascii=False))
            pieces.append(attached)

    def _spend(self, text: str) -> None:
        self._unbudgeted_size += len(text) + _CHARS_PER_CHUNK
        if self._unbudgeted_size > MAX_UNBUDGETED_CHARS:
            raise BackendError("The model server sent reasoning or tool calls without end.")


def _text_of(content: Any) -> str:
    """The text of a string, or of the text parts in a list."""
    if isinstance(content, str):
        return content
    return "".join(string(part["text"]) for part in content if part.get("type") == "text")
