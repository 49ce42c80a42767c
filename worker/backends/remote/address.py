"""Reads a `--backend-url` as people write it: a bare host, an API's base, or a whole route."""

import re
from dataclasses import dataclass

from worker.backends.base import BackendOptions
from worker.net.endpoint import Endpoint, parse_url

_NAME = "model server"
_OPENAI_ROUTE = re.compile(r"(/chat)?/completions$")
_OTHER_ROUTE = re.compile(r"/(generate|generate_stream|queue/join)$")
_VERSIONED = re.compile(r"/v\d\w*/openai$|/openai/deployments/[^/]+$|/v\d\w*$")


@dataclass(frozen=True)
class Address:
    """Where a model server and its routes are."""

    endpoint: Endpoint
    """The server's root."""
    host: str
    openai_prefix: str
    """What lies between the root and `/chat/completions`."""
    names_openai: bool
    """The URL was that of an OpenAI API, which matters on a server that has several."""


def locate(url: str, options: BackendOptions) -> Address:
    """Split the URL into the server's root and what follows it. Raises `ConfigError`."""
    parsed = parse_url(url, name=_NAME, schemes=("http", "https", "ws", "wss"))
    parsed = parsed.with_scheme(parsed.scheme.replace("ws", "http"))
    path, prefix, names_openai = parsed.path.rstrip("/"), "/v1", False
    if options.route:
        pass  # The operator has said where the root ends.
    elif _OTHER_ROUTE.search(path):
        path = _OTHER_ROUTE.sub("", path)
    elif _OPENAI_ROUTE.search(path) or _VERSIONED.search(path):
        path, names_openai = _OPENAI_ROUTE.sub("", path), True
        path, prefix = path.removesuffix("/v1"), "/v1" if path.endswith("/v1") else ""
    root = str(parsed.with_path(path, keep_query=True))
    endpoint = Endpoint(
        root, name=_NAME, key=options.key, basic_auth=options.basic_auth, headers=options.headers
    )
    return Address(endpoint, parsed.host or "", prefix, names_openai)
