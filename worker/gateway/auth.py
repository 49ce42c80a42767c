"""API keys, and what their holders may do. No I/O."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field, ValidationError, field_validator

from worker.client import MAX_PRIORITY
from worker.errors import ConfigError, InvalidRequest, describe_validation
from worker.gateway.bodies import Submission
from worker.gateway.errors import Forbidden, Unauthorized
from worker.gateway.limits import Amount, Rates, UserLimits
from worker.protocol import MAX_INT32, OPTIONS, Name, Trait
from worker.queue.status import QueueStatus
from worker.settings.sources import with_known_names

MIN_KEY_CHARS = 16
_KEY_ID_LENGTH = 12


class Caller(Rates):
    """The sender of a request: its tenant, its rights and its limits."""

    tenant: Name
    max_priority: int = Field(0, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    max_open: int | None = Field(None, ge=0, le=2**31 - 1)
    operator: bool = False
    tools: list[Name] | None = None
    """The names of the workers' tools and plugins that it may ask for. `None` is all of them."""
    plugin_urls: bool = False
    models: list[Name] | None = None
    """The served names that it may ask for. `None` is all of them."""
    max_tokens: Amount | None = Field(None, ge=1, le=MAX_INT32)
    """The most tokens in one reply."""
    per_user: UserLimits | None = None

    def may_use(self, tool: str) -> bool:
        return self.tools is None or tool in self.tools

    def whole_plugins(self, queue: QueueStatus) -> set[str]:
        """The plugins that its `tools` lists. A name that a tool has too stands for that tool alone."""
        return (queue.plugins.keys() - queue.tools) & set(self.tools or ())

    def may_use_model(self, model: str) -> bool:
        return self.models is None or model in self.models

    def check_rights(self, submission: Submission) -> None:
        """Check that this caller may ask for all that the submission does.

        Raises `Forbidden`, or `InvalidRequest` for more replies than it could ever have open.
        """
        options = submission.options
        if options.get("priority", -MAX_PRIORITY) > self.max_priority:
            raise Forbidden(f"this key may ask for at most {self.max_priority}", field="priority")
        if self.max_open and len(submission.inputs) * submission.copies > self.max_open:
            raise InvalidRequest(f"this key may have at most {self.max_open} open replies", field="n")
        for name, declared in OPTIONS.items():
            if options.get(name, {}) != {} and Trait.OPEN not in declared.traits and not self.operator:
                deed = "pass options straight to a model server" if name == "extra" else "set it"
                raise Forbidden(f"only an operator's key may {deed}", field=name)
        for plugin in options.get("plugins", []):
            if isinstance(plugin, str) and not self.may_use(plugin):
                raise Forbidden(f"this key may not use {plugin[:64]}", field="plugins")
            if not isinstance(plugin, str) and not self.plugin_urls:
                raise Forbidden("this key may not give plugins by URL", field="plugins")


ANYONE = Caller(tenant="default", max_priority=MAX_PRIORITY, operator=True, plugin_urls=True)
"""Whoever reaches a gateway that has no keys."""


class ApiKey(Caller):
    """A caller with its secret, as the keys file lists it."""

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
        """A token that lets its bearer read one reply, at any gateway that has this key.

        `birth` tells that reply from a later reply that gets the same id from the same idempotency key.
        """
        return f"{self.key_id}{self._sign(f'read {birth}.{reply_id}')}.{birth}"

    @property
    def key_id(self) -> str:
        return self._sign("id")[:_KEY_ID_LENGTH]

    def _sign(self, message: str) -> str:
        return hmac.new(self.key.encode(), _as_bytes(message), "sha256").hexdigest()[:32]


class Keyring:
    """A gateway's keys. Without any, every caller is `ANYONE`."""

    def __init__(self, keys: Sequence[ApiKey]) -> None:
        # Looked up by digest, so that the time a lookup takes says nothing about a key.
        self._by_digest = {_digest(key.key): key for key in keys}
        self._by_id = {key.key_id: key for key in keys}

    def holder_of(self, *secrets: str) -> Caller:
        """The caller who has the first of these that is a key. Raises `Unauthorized`."""
        if not self._by_digest:
            return ANYONE
        for digest in map(_digest, secrets):
            if digest in self._by_digest:
                return self._by_digest[digest]
        raise Unauthorized

    def issuer_of(self, token: str, reply_id: str) -> ApiKey | None:
        """The key that made this read token for this reply, if one did."""
        key = self._by_id.get(token[:_KEY_ID_LENGTH])
        genuine = key and key.read_token(reply_id, token.rpartition(".")[2])
        return key if genuine and hmac.compare_digest(_as_bytes(genuine), _as_bytes(token)) else None


def keys_in(headers: Mapping[str, str]) -> list[str]:
    """The keys in `Authorization: Bearer KEY` and in `X-Api-Key`.

    Anthropic's clients send either, or both if their environment has a key for another service too.
    """
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    given = [token if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", "")]
    return [secret.strip() for secret in given if secret]


def parse_keys(document: Mapping[str, Any], source: str) -> list[ApiKey]:
    """The keys of a parsed keys file. Raises `ConfigError`, which never quotes a key."""
    tables = with_known_names(document, ["keys"], source).get("keys")
    tables = [tables] if isinstance(tables, dict) else tables
    if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise ConfigError(f"{source} has no keys. Give each a [[keys]] table with `key` and `tenant`.")
    keys: dict[str, ApiKey] = {}
    for number, table in enumerate(tables, 1):
        place = f"{source}, entry {number}"
        settings = with_known_names(table, ApiKey.model_fields, place)
        if isinstance(per_user := settings.get("per_user"), dict):
            settings["per_user"] = with_known_names(per_user, UserLimits.model_fields, f"{place}, per_user")
        try:
            key = ApiKey.model_validate(settings)
        except ValidationError as error:
            raise ConfigError(f"{place}: {describe_validation(error)}.") from None
        if keys.setdefault(key.key, key) is not key:
            raise ConfigError(f"{place}: an earlier entry has the same key.")
    return list(keys.values())


def _digest(secret: str) -> bytes:
    return hashlib.sha256(_as_bytes(secret)).digest()


def _as_bytes(text: str) -> bytes:
    """Text as UTF-8. Headers and paths can hold bytes that are not UTF-8."""
    return text.encode(errors="replace")
