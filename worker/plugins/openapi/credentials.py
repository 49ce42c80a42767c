"""What an operator's OpenAPI plugin sends to prove who calls, and where. No I/O."""

import json
import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self
from urllib.parse import quote

from yarl import URL

from worker.net.endpoint import Endpoint
from worker.net.web import Site
from worker.plugins.remote import fill_secrets, has_secrets

_HOLDS_A_SECRET = re.compile("auth|cookie|credential|key|pass|secret|session|sig|token", re.IGNORECASE)
_MIN_SECRET_CHARS = 6


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """The options `key`, `header.NAME` and `query.NAME`, whose values may name a request's secrets."""

    name: str
    """Stands for the plugin in messages."""
    home: URL = field(repr=False)
    """The only origin that gets them."""
    document_url: URL | None = field(repr=False)
    key: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    query: Mapping[str, str] = field(repr=False)
    scheme: object = None
    """The document's security scheme, which says where the key goes."""

    @property
    def is_empty(self) -> bool:
        return not (self.key or self.headers or self.query)

    def for_user(self, secrets: Mapping[str, str]) -> Self:
        """The credentials for one call. Raises `ToolError` if its request lacks a secret."""
        # A header that carries the user's secret takes the place of one that carries the operator's key.
        own = {name.lower() for name, value in self.headers.items() if has_secrets(value)}
        is_replaced = any(name.lower() in own for name in self._placed_key()[0])
        return replace(
            self,
            key="" if is_replaced else fill_secrets(self.key, secrets),
            headers={name: fill_secrets(value, secrets) for name, value in self.headers.items()},
            query={name: fill_secrets(value, secrets) for name, value in self.query.items()},
        )

    def without_users(self) -> Self:
        """The operator's own credentials, with which the description is fetched."""
        return replace(
            self,
            key="" if has_secrets(self.key) else self.key,
            headers={name: value for name, value in self.headers.items() if not has_secrets(value)},
            query={name: value for name, value in self.query.items() if not has_secrets(value)},
        )

    def sites(self) -> tuple[Site, ...]:
        """The home's site, and then the document's. Raises `ConfigError` for a bad header."""
        key_headers, key_query = self._placed_key()
        headers = Endpoint(str(self.home), name=self.name, headers={**self.headers, **key_headers}).headers
        home = Site(url=self.home, headers=headers, query={**self.query, **key_query})
        if self.document_url is None:
            return (home,)
        login_in_url = Endpoint(str(self.document_url), name=self.name).headers
        return home, Site(url=self.document_url, headers=login_in_url)

    def spellings(self) -> list[str]:
        """The credentials in each spelling that a server might quote, the longest first."""
        home = self.sites()[0]
        parts = {self.key, self.key.partition(":")[2]}
        for name, value in (*home.headers.items(), *home.query.items()):
            if _HOLDS_A_SECRET.search(name):
                parts |= {value, *re.split(r"^\w+ |; *", value)}  # without its scheme, and each cookie
        spellings = {text for part in parts for text in _spellings(part) if len(text) >= _MIN_SECRET_CHARS}
        return sorted(spellings, key=len, reverse=True)

    def _placed_key(self) -> tuple[dict[str, str], dict[str, str]]:
        """The key as headers and as a query, where the security scheme wants it."""
        if not self.key:
            return {}, {}
        match self.scheme:
            case {"type": "apiKey", "in": "query", "name": str(name)}:
                return {}, {name: self.key}
            case {"type": "apiKey", "in": "header", "name": str(name)}:
                return {name: self.key}, {}
            case {"type": "apiKey", "in": "cookie", "name": str(name)}:
                return {"Cookie": f"{name}={self.key}"}, {}
            case {"scheme": str(kind)} | {"type": str(kind)} if kind.lower() == "basic":
                login = b64encode(self.key.encode()).decode() if ":" in self.key else self.key
                return {"Authorization": f"Basic {login}"}, {}
        return {"Authorization": f"Bearer {self.key}"}, {}


def _spellings(secret: str) -> tuple[str, ...]:
    as_sent = URL().with_query({"": secret}).raw_query_string.removeprefix("=")
    as_json = json.dumps(secret)[1:-1]
    return secret, as_sent, quote(secret, safe=""), as_json, as_json.replace("/", r"\/")
