"""API keys, and what their holders may do. No I/O."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from worker.client import MAX_PRIORITY
from worker.errors import ConfigError, describe_validation
from worker.protocol import Name
from worker.settings.sources import with_known_names

MIN_KEY_CHARS = 16
_KEY_ID_LENGTH = 12


class Caller(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    tenant: Name
    max_priority: int = Field(0, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    max_open: int | None = Field(None, ge=0, le=2**31 - 1)
    operator: bool = False
    tools: list[Name] | None = None
    """The worker-side tools that it may ask for. `None` is all of them."""
    plugin_urls: bool = False

    def may_use(self, tool: str) -> bool:
        return self.tools is None or tool in self.tools


ANYONE = Caller(tenant="default", max_priority=MAX_PRIORITY, operator=True, plugin_urls=True)
"""Whoever reaches a gateway that has no keys."""


class ApiKey(Caller):
    key: str = Field(repr=False)

    @field_validator("key")
    @classmethod
    def _is_usable(cls, key: str) -> str:
        if len(key) < MIN_KEY_CHARS or not (key.isascii() and key.isprintable()) or " " in key:
            raise ValueError(
                f"use {MIN_KEY_CHARS} or more ASCII characters and no spaces, as from `openssl rand -hex 24`"
            )
        return key

    def read_token(self, reply_id: str, birth: str) -> str:
        """Lets its bearer read that one reply, at any gateway that has this key.

        `birth` tells it from a later reply that gets the same id from the same idempotency key.
        """
        return f"{self.key_id}{self._sign(f'read {birth}.{reply_id}')}.{birth}"

    @property
    def key_id(self) -> str:
        return self._sign("id")[:_KEY_ID_LENGTH]

    def _sign(self, message: str) -> str:
        return hmac.new(self.key.encode(), _as_bytes(message), "sha256").hexdigest()[:32]


class Keyring:
    def __init__(self, keys: Sequence[ApiKey]) -> None:
        # Looked up by digest, so that the time a lookup takes says nothing about a key.
        self._by_digest = {_digest(key.key): key for key in keys}
        self._by_id = {key.key_id: key for key in keys}

    def holder_of(self, secret: str) -> ApiKey | None:
        return self._by_digest.get(_digest(secret))

    def issuer_of(self, token: str, reply_id: str) -> ApiKey | None:
        key = self._by_id.get(token[:_KEY_ID_LENGTH])
        genuine = key and key.read_token(reply_id, token.rpartition(".")[2])
        return key if genuine and hmac.compare_digest(_as_bytes(genuine), _as_bytes(token)) else None


def parse_keys(document: Mapping[str, Any], source: str) -> list[ApiKey]:
    """The keys of a parsed keys file. Raises `ConfigError`, which never quotes a key."""
    tables = with_known_names(document, ["keys"], source).get("keys")
    tables = [tables] if isinstance(tables, dict) else tables
    if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise ConfigError(f"{source} has no keys. Give each a [[keys]] table with `key` and `tenant`.")
    keys: dict[str, ApiKey] = {}
    for number, table in enumerate(tables, 1):
        place = f"{source}, entry {number}"
        try:
            key = ApiKey.model_validate(with_known_names(table, ApiKey.model_fields, place))
        except ValidationError as error:
            raise ConfigError(f"{place}: {describe_validation(error)}.") from None
        if keys.setdefault(key.key, key) is not key:
            raise ConfigError(f"{place}: an earlier entry has the same key.")
    return list(keys.values())


def _digest(secret: str) -> bytes:
    return hashlib.sha256(_as_bytes(secret)).digest()


def _as_bytes(text: str) -> bytes:
    """Headers and paths can hold bytes that are not UTF-8."""
    return text.encode(errors="replace")
