"""Decides how to ask again after a server has refused a request. No I/O.

Servers that claim OpenAI's API differ in which fields, budgets and orders of roles they take, and mostly say
so only by refusing. A refusal costs no generation, so the request is simply written another way.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from worker.backends.remote.budget import GUESSED_TOKENS, is_vague, smaller_budget
from worker.backends.remote.errors import meanings, own_words
from worker.backends.remote.openai.dialect import Dialect
from worker.backends.remote.openai.request import RequestBody, Variant
from worker.backends.remote.openai.roles import MAX_STRICTNESS
from worker.errors import ContextOverflow, InvalidRequest, MediaRefused, ToolsUnsupported, UnsupportedOption
from worker.interface import GenerateStreamRequest
from worker.protocol import Message

MAX_REFUSALS = 12


class Fallbacks:
    """The ways to write one request. Send `body`, and after each refusal call `fall_back`."""

    def __init__(
        self,
        dialect: Dialect,
        request: GenerateStreamRequest,
        write: Callable[[Variant], RequestBody],
        variant: Variant,
    ) -> None:
        self.variant = variant
        self.body = write(variant)
        self.unknown_fields: set[str] = set()
        """The fields that the server said it does not know. That is worth remembering if it then answers."""
        self._dialect, self._request, self._write = dialect, request, write
        self._tried = {variant}
        self._refusal_before_guess: InvalidRequest | None = None

    def fall_back(self, refusal: InvalidRequest) -> None:
        """Change `body` to meet the refusal. If nothing would, raise the error that the job should get."""
        if self._refusal_before_guess is not None:
            raise self._refusal_before_guess
        words = own_words(refusal)
        meant = meanings(self._dialect.wording, words)
        self._raise_for_pipeline(words, meant)
        for variant in self._remedies(words, meant):
            if self._adopt(variant):
                return
        if isinstance(refusal, ContextOverflow):
            raise refusal
        if "media" in meant and any(message.parts for message in self._chat):
            raise MediaRefused(f"the model server refuses an image or a file: {refusal}")
        if "roles" in meant and self._involves_tools:
            raise ToolsUnsupported("The model server's template takes no tool calls.")
        if any(map(self._adopt, self._guesses(meant))):
            self._refusal_before_guess = refusal
            return
        raise refusal

    def _raise_for_pipeline(self, words: str, meant: dict[str, str]) -> None:
        """Raises if the remedy is another prompt, or to drop an option, which the final event has to name."""
        parameters = self._request.parameters
        if "no_tools" in meant and self._request.tools:
            raise ToolsUnsupported("The model server has no tool calls for this request.")
        if "no_effort" in meant and parameters.reasoning_effort:
            raise UnsupportedOption("the model server refuses it", field="reasoning_effort")
        if "chat_template_kwargs" in words and parameters.chat_template_kwargs:
            raise UnsupportedOption("the model server refuses it", field="chat_template_kwargs")

    def _remedies(self, words: str, meant: dict[str, str]) -> Iterator[Variant]:
        """The variants that would meet what the server said, the best first."""
        variant, route = self.variant, self._dialect.route_for(self._request)
        if "wants_reasoning" in meant:
            yield replace(variant, left_out=variant.left_out - self.body.attached)
            yield replace(variant, pads_reasoning=True)
            return
        droppable = self.body.optional | self.body.attached
        if "unknown" in meant and self._dialect.is_hosted and route is self._dialect.chat:
            droppable.add(route.budget)  # Its other name takes its place.
        if named := _named_in(words, droppable - variant.left_out):
            if "unknown" in meant:
                self.unknown_fields |= named
            yield replace(variant, left_out=variant.left_out | named)
        if variant.budget is not None:
            if is_vague(meant) and route.fills_context:
                yield replace(variant, budget=None)
            if budget := smaller_budget(meant, self._request, variant.budget):
                yield replace(variant, budget=budget)
        elif "budget" in meant and "overflow" not in meant:
            yield replace(variant, budget=GUESSED_TOKENS)  # The server insists on one.
        if "overflow" in meant:
            return
        yield replace(variant, wraps_raw_arguments=True)
        if "call_id" in meant:
            yield replace(variant, short_ids=True)
        if "roles" in meant:
            for strictness in range(variant.strictness + 1, MAX_STRICTNESS + 1):
                yield replace(variant, strictness=strictness)

    def _guesses(self, meant: dict[str, str]) -> Iterator[Variant]:
        """What may help when the server names no field: all that it once attached, or none of it."""
        variant = self.variant
        if "missing" in meant:
            yield replace(variant, left_out=variant.left_out - self.body.attached)
        yield replace(variant, left_out=variant.left_out | self.body.attached)

    def _adopt(self, variant: Variant) -> bool:
        """Switch to the variant, unless it has been tried or changes nothing."""
        if variant in self._tried or len(self._tried) > MAX_REFUSALS:
            return False
        body = self._write(variant)
        if body.fields == self.body.fields:
            return False
        self._tried.add(variant)
        self.variant, self.body = variant, body
        return True

    @property
    def _chat(self) -> list[Message]:
        return [item for item in self._request.inputs if isinstance(item, Message)]

    @property
    def _involves_tools(self) -> bool:
        return any(message.tool_calls or message.role == "tool" for message in self._chat)


def _named_in(words: str, names: Iterable[str]) -> set[str]:
    return set(names) & set(re.findall(r"\w+", words))
