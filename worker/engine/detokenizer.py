"""Turns a reply's ids into text as they come."""

import hashlib
import json
import re
from collections.abc import Iterable

from transformers import PreTrainedTokenizerBase

from worker.interface import Token
from worker.protocol import ScoredToken

Alternatives = tuple[ScoredToken, ...]
_BYTE_PIECE = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Vocabulary:
    """A tokenizer, and what every reply needs to know about it. For one thread at a time."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, end_ids: Iterable[int] = ()) -> None:
        self._tokenizer = tokenizer
        pieces = sorted((token_id, piece) for piece, token_id in tokenizer.get_vocab().items())
        self.fingerprint = hashlib.sha256(json.dumps(pieces).encode()).hexdigest()[:16]
        self.known_ids = frozenset(token_id for token_id, _ in pieces)
        self.byte_ids = frozenset(token_id for token_id, piece in pieces if _BYTE_PIECE.fullmatch(piece))

        self.eos_id: int | None = tokenizer.eos_token_id
        self.end_ids = frozenset(end_ids) | (set() if self.eos_id is None else {self.eos_id})
        marked = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special_ids = self.end_ids | marked | set(tokenizer.all_special_ids)
        self.some_word = self.encode("a")[-1:]
        self._spellings: dict[int, str] = {}

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def describe(self, token_id: int, logprob: float) -> ScoredToken:
        """Describes a token by itself, spelled as it is in the middle of a text."""
        if (text := self._spellings.get(token_id)) is None:
            ids = [*self.some_word, token_id] if token_id in self.known_ids else []
            text = self._spellings[token_id] = self.decode(ids)[len(self.decode(self.some_word)) :]
        special = token_id in self.special_ids
        return ScoredToken(text=text, log_prob=logprob, token_id=token_id, special=special)


class Detokenizer:
    """Decodes one reply incrementally, to the same text as decoding all its ids at once."""

    def __init__(self, vocabulary: Vocabulary, *, mid_text: bool = False) -> None:
        """Starts a reply. With `mid_text` it follows other text, so its first word keeps a leading space."""
        self._vocabulary = vocabulary
        # Ids are decoded behind a few settled ones, as decoders treat the start of a text specially.
        self._context = vocabulary.some_word if mid_text else []
        self._unsettled: list[int] = []
        self._shown = len(vocabulary.decode(self._context))
        """How much of the text of the context and the unsettled ids has been handed out."""
        self._held: Token | None = None

    def push(
        self, token_id: int, logprob: float | None = None, *, top: Alternatives = (), last: bool = False
    ) -> list[Token]:
        """The tokens that are ready, in order. After `last`, every id pushed has had its token.

        A token that leaves text unsettled waits for the next one. If that is special, its text is
        its spelling alone, so the waiting token has to carry the rest.
        """
        ready = [] if self._held is None else [self._held]
        self._held = None
        special = token_id in self._vocabulary.special_ids
        if special:
            rest = self._take(settle=True)
            if ready:
                ready[0].text += rest
        # A model's head is often padded beyond its tokenizer, with ids that have no text.
        if token_id in self._vocabulary.known_ids:
            self._unsettled.append(token_id)
        text = self._take(settle=special or last)
        token = Token(text=text, id=token_id, logprob=logprob, special=special, top=top)
        if self._unsettled:
            self._held = token
            return ready
        return [*ready, token]

    def resume(self, ids: list[int], shown: str) -> str:
        """Take up a reply whose `ids` were handed out with the text `shown`. Returns their text here."""
        text = "".join(token.text for token_id in ids for token in self.push(token_id))
        if self._held is not None:
            text += self._held.text
            self._held = None
        if len(shown) > len(text):
            text += self._take(settle=True)
        return text

    def _take(self, *, settle: bool) -> str:
        """The text that no later id can change, or with `settle`, all that is left."""
        if not self._unsettled:
            return ""
        # Byte fallback decodes a run of bytes as a whole: one bad byte spoils those before it too.
        if not settle and self._unsettled[-1] in self._vocabulary.byte_ids:
            return ""
        text = self._vocabulary.decode(self._context + self._unsettled)[self._shown :]
        if not settle and text.endswith("\ufffd"):
            text = text.rstrip("\ufffd")
            self._shown += len(text)
        else:
            self._context, self._unsettled = self._unsettled, []
            self._shown = len(self._vocabulary.decode(self._context))
        return text
