"""Raw prompts that are given as token ids, as evaluation harnesses send them."""

from typing import Self

from worker.errors import InvalidRequest, UnsupportedOption
from worker.prompting.template import ChatTemplate
from worker.protocol import Message

_MAX_ID_DIGITS = 10


class DecodedPrompt(str):
    """The text of some token ids, for hooks and for servers that take text. It remembers the ids, since
    encoding it may give others. Any edit makes a plain string, which is then encoded as usual."""

    ids: list[int]

    @classmethod
    def read(cls, input: str | list[Message], template: ChatTemplate) -> Self:
        """Decode an input of ids in decimal. This blocks. Raises `InvalidRequest`."""
        if template.tokenizer is None:
            raise UnsupportedOption("this model's worker has no tokenizer, so give text", field="input")
        words = input.split() if isinstance(input, str) else []
        if not words or not all(word.isdecimal() and len(word) <= _MAX_ID_DIGITS for word in words):
            raise InvalidRequest("give token ids, with spaces between them", field="input")
        ids = list(map(int, words))
        if max(ids) >= len(template.tokenizer):
            raise InvalidRequest(f"this model has no token {max(ids)}", field="input")
        prompt = cls(template.decode(ids))
        prompt.ids = ids
        return prompt
