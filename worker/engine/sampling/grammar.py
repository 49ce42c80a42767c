"""Holds a reply to a JSON schema or a regular expression, through llguidance."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from transformers import PreTrainedTokenizerBase

from worker.errors import InvalidRequest
from worker.protocol import Grammar

if TYPE_CHECKING:
    from llguidance._lib import JsonCompileOptions

# At most one space, and only after a separator: given the chance, a model may write whitespace for ever.
_JSON_LAYOUT: "JsonCompileOptions" = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}
# Not the loop's own executor, which slow grammars could fill. llguidance works without the GIL.
_COMPILERS = ThreadPoolExecutor(2, thread_name_prefix="grammar")


class Matcher:
    """One reply's place in its grammar. Each method raises `InvalidRequest` if the grammar cannot go on."""

    def __init__(self, tokenizer: LLTokenizer, grammar: Grammar, reply: list[int]) -> None:
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokenizer, _definition(grammar), log_level=0, limits=limits)
        self._check()
        if not self._matcher.consume_tokens(reply):
            raise InvalidRequest("the reply so far does not match the grammar", field="generated")
        self.allowed = self._next_mask()

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self.allowed = self._next_mask()

    def _next_mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InvalidRequest(" ".join(self._matcher.get_error().split())[:300], field="grammar")


class GrammarCompiler:
    """Compiles grammars for one model's vocabulary."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int, end_ids: frozenset[int]) -> None:
        """Indexes the vocabulary, which blocks. `size` is the width of the logits.

        Raises `ValueError` for a tokenizer that llguidance cannot read.
        """
        if not tokenizer.is_fast or not end_ids:
            raise ValueError("it takes a tokenizer.json and an end token")
        self._tokenizer = LLTokenizer(
            tokenizer.backend_tokenizer.to_str(), n_vocab=max(size, len(tokenizer)), eos_token=sorted(end_ids)
        )

    async def compile(self, grammar: Grammar, reply: list[int]) -> Matcher:
        """A matcher that has read `reply`. Raises `InvalidRequest`."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(_COMPILERS, Matcher, self._tokenizer, grammar, reply)


def _definition(grammar: Grammar) -> str:
    if isinstance(grammar.value, str):
        return LLMatcher.grammar_from_regex(grammar.value)
    # That key sets the compiler's options, and could bring the whitespace back.
    schema = {key: value for key, value in grammar.value.items() if key != "x-guidance"}
    try:
        return LLMatcher.grammar_from_json_schema(schema, overrides=_JSON_LAYOUT)
    except ValueError as error:
        raise InvalidRequest(str(error), field="grammar") from error
