"""A server's address and credentials, kept apart so that each is shown only where it may be."""

import re
from base64 import b64encode
from collections.abc import Collection, Mapping
from urllib.parse import quote

from yarl import URL

from worker.errors import ConfigError

_MAX_QUOTE_CHARS = 400
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OUR_HEADERS = ("connection", "content-length", "content-type", "transfer-encoding", "upgrade")
# A word that is not the name in a `name=value`.
_VALUE = re.compile(r'[^\s;,="]++(?!=[^\s;,=])')
_ADDRESS = re.compile(
    r"\b[a-z][a-z0-9+]{1,15}://\S+"
    r"|\b\d{1,3}(?:\.\d{1,3}){3}\b(?::\d+)?"
    r"|\[[0-9a-f]*:[0-9a-f:]+\](?::\d+)?",
    re.IGNORECASE,
)


def parse_url(text: str, *, name: str, schemes: Collection[str]) -> URL:
    """A URL with a host. Raises `ConfigError`, without repeating the text, which may hold a password."""
    try:
        url = URL(text.strip())
        if url.scheme in schemes and url.host and url.port and not re.search(r"\s", url.host):
            url.host.encode("idna")
            return url
    except ValueError:
        pass
    beginnings = " or ".join(f"{scheme}://" for scheme in schemes)
    raise ConfigError(f"The URL of the {name} is not valid: give {beginnings}, a host and optionally a port.")


def printable(url: URL) -> str:
    """The URL without the parts that can hold a secret. For operators, not for end users."""
    return str(url.with_user(None).with_query(None).with_fragment(None))


def header_value(key: str, *, name: str) -> str:
    """The key without the newline that a secrets file leaves. Raises `ConfigError`."""
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"The key for the {name} holds a character that an HTTP header cannot carry.")
    return key


def _checked_headers(headers: Mapping[str, str], *, name: str) -> dict[str, str]:
    for header, value in headers.items():
        # Not even the name is repeated: in a mistyped setting it may be the secret.
        if not (HEADER_NAME.fullmatch(header) and value.isascii() and value.strip().isprintable()):
            raise ConfigError(f"A header for the {name} holds a character that HTTP cannot carry.")
        if header.lower() in _OUR_HEADERS:
            raise ConfigError(f"The header {header} cannot be set for the {name}.")
    return {header: value.strip() for header, value in headers.items()}


class Endpoint:
    """An HTTP server. `name`, such as "model server", stands for it in messages that end users see.

    Of `key`, `basic_auth`, credentials in the URL and an Authorization header, at most one may be given.
    """

    def __init__(
        self,
        url: str,
        *,
        name: str,
        key: str | None = None,
        basic_auth: tuple[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        parsed = parse_url(url, name=name, schemes=("http", "https"))
        in_url = (parsed.user or "", parsed.password or "") if parsed.user or parsed.password else None
        key = header_value(key or "", name=name)
        self.headers = _checked_headers(headers or {}, name=name)
        in_header = "authorization" in map(str.lower, self.headers)
        if sum(map(bool, (key, basic_auth, in_url, in_header))) > 1:
            raise ConfigError(
                f"Give the {name} only one of a key, a user name and password, credentials in its URL, "
                "or an Authorization header."
            )
        self.name = name
        self._url = parsed.with_user(None)

        # Short query values are switches and versions, and hiding those would garble messages.
        secrets = [value for value in parsed.query.values() if len(value) >= 8]
        for value in self.headers.values():
            # A server may echo one cookie of several, or a token without its scheme.
            secrets += [part for part in (value, *_VALUE.findall(value)) if len(part) >= 4]
        if key:
            self.headers["Authorization"] = f"Bearer {key}"
            secrets.append(key)
        elif login := basic_auth or in_url:
            encoded = b64encode(":".join(login).encode(errors="surrogateescape")).decode()
            self.headers["Authorization"] = f"Basic {encoded}"
            secrets += [encoded, login[1] or login[0]]
        secrets += [quote(secret, safe="", errors="surrogateescape") for secret in secrets]
        self._secrets = sorted(set(filter(None, secrets)), key=len, reverse=True)
        self._host = re.compile(rf"(?<![\w.-]){re.escape(parsed.host or '')}(?::\d+)?(?![\w-])", re.I)

    def __str__(self) -> str:
        return printable(self._url)

    def url(self, route: str) -> URL:
        """The route under the URL's own path, with its query."""
        path = f"{self._url.path.rstrip('/')}/{route.lstrip('/')}"
        return self._url.with_path(path).with_query(self._url.query)

    def quote(self, text: str) -> str:
        """The server's own words as one short line, without the credentials or addresses in them."""
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        text = self._host.sub("[address]", _ADDRESS.sub("[address]", text[: 4 * _MAX_QUOTE_CHARS]))
        text = " ".join("".join(char if char.isprintable() else " " for char in text).split())
        return text if len(text) <= _MAX_QUOTE_CHARS else f"{text[:_MAX_QUOTE_CHARS]}..."
