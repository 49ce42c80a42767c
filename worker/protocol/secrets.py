"""The end user's credentials, which a request carries for its tools, and how they are kept out of text."""

import json
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Iterable, Iterator
from typing import Annotated
from urllib.parse import quote, quote_plus

from pydantic import AfterValidator, Field, JsonValue

MAX_SECRETS = 32
MAX_SECRETS_BYTES = 2**15
MIN_MASKED_CHARS = 4
"""Masking a shorter value would garble most results, and the gaps would give it away."""
REDACTED = "[redacted]"
_MIN_BASE64_CHARS = 8
_GAP = "\ud800"
"""No secret has half a surrogate pair. `REDACTED` itself could match the next secret, and grow each time."""


def _within_limit(secrets: dict[str, str]) -> dict[str, str]:
    if sum(len(value.encode()) for value in secrets.values()) > MAX_SECRETS_BYTES:
        raise ValueError(f"together they may have {MAX_SECRETS_BYTES} bytes")
    return secrets


_Name = Annotated[str, Field(min_length=1, max_length=64)]
_Value = Annotated[str, Field(max_length=MAX_SECRETS_BYTES)]
Secrets = Annotated[dict[_Name, _Value], Field(max_length=MAX_SECRETS), AfterValidator(_within_limit)]


class Mask:
    """Replaces secrets in what a plugin gives back, as when a server quotes the token that it refused.

    This guards against accidents. A plugin that means to pass a secret on can always disguise it.
    """

    def __init__(self, secrets: Iterable[str]) -> None:
        spellings = {spelling for secret in secrets for spelling in _spellings(secret)}
        # The longest come first, so that nothing is left of a secret that contains another.
        self._spellings = sorted(spellings, key=lambda spelling: (-len(spelling), spelling))

    def __bool__(self) -> bool:
        return bool(self._spellings)

    def text(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, _GAP)
        return text.replace(_GAP, REDACTED) if self else text

    def json(self, value: JsonValue) -> JsonValue:
        """A JSON value with its strings, keys and numbers masked."""
        if not self or value is None or isinstance(value, bool):
            return value
        if isinstance(value, dict):
            return self.object(value)
        if isinstance(value, list):
            return [self.json(item) for item in value]
        masked = self.text(str(value))
        return value if masked == str(value) else masked

    def object(self, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        return {self.text(name): self.json(value) for name, value in fields.items()}


def _spellings(secret: str) -> Iterator[str]:
    """How a secret reads in plain text, JSON, a Python `repr`, a URL and base64."""
    whole = secret.strip()
    scheme, _, token = whole.partition(" ")
    for value in (whole, token.strip()) if scheme.lower() in ("bearer", "basic", "token") else (whole,):
        if len(value) < MIN_MASKED_CHARS:
            continue
        escaped = (json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1], repr(value)[1:-1])
        yield value
        yield from escaped
        yield from (json.dumps(spelling)[1:-1] for spelling in escaped)  # JSON that quotes JSON
        yield escaped[0].replace("/", "\\/")
        yield from (quote(value), quote(value, safe=""), quote_plus(value))
        if len(value) >= _MIN_BASE64_CHARS:
            yield from _in_base64(value.encode())


def _in_base64(data: bytes) -> Iterator[str]:
    """The characters that `data` alone decides, wherever it starts in a longer text, as in Basic auth."""
    for offset in range(3):
        first, end = (offset * 8 + 5) // 6, (offset + len(data)) * 8 // 6
        for encode in (b64encode, urlsafe_b64encode):
            yield encode(bytes(offset) + data)[first:end].decode()
