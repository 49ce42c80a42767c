"""An OpenAPI plugin that the operator named, and holds the credentials for."""

import json
import re
from base64 import b64encode
from dataclasses import replace
from urllib.parse import quote

from loguru import logger
from yarl import URL

from worker.errors import ToolError
from worker.net.endpoint import Endpoint, header_value, parse_url, printable
from worker.net.policy import origin_of
from worker.net.web import AddressRefused, Site, Web
from worker.plugins.openapi.api import Description, LoadLimits
from worker.plugins.openapi.operations import Rules
from worker.plugins.openapi.schemas import SchemaNode
from worker.plugins.remote import RemoteOptions
from worker.plugins.sources import Plugin, Source

LIMITS = LoadLimits(seconds=60, bytes=32 * 2**20, documents=128, effort=20_000_000, operations=2048)

_HOLDS_A_SECRET = re.compile("auth|cookie|credential|key|pass|secret|session|sig|token", re.IGNORECASE)
_MIN_SECRET_CHARS = 6


async def load_api(source: Source, web: Web) -> Plugin:
    """Load an API's tools. Credentials go to one origin: the option `server`'s, or else the URL's."""
    try:
        return await _load(source, web)
    except AddressRefused:
        raise source.error("it points to a private address. Allow it with --allow-plugin-network.") from None
    except ToolError as error:
        raise source.error(str(error)[0].lower() + str(error)[1:]) from None


async def _load(source: Source, web: Web) -> Plugin:
    options = RemoteOptions(source, "server", "key", "header.NAME", "query.NAME")
    name = f"plugin {source.name}"
    url, server = URL(source.target), None
    if "server" in source.options:
        server = parse_url(source.options["server"], name=f"server of the {name}", schemes=("http", "https"))
    key = header_value(source.options.get("key", ""), name=name)
    headers, query = options.family("header"), options.family("query")

    def sites_with(headers: dict[str, str], query: dict[str, str]) -> tuple[Site, ...]:
        home = url if server is None or origin_of(server) == origin_of(url) else server
        checked = Endpoint(str(home), name=name, headers=headers).headers
        login_in_url = Endpoint(str(url), name=name).headers
        return Site(url=home, headers=checked, query=query), Site(url=url, headers=login_in_url)

    # Where the key belongs is written in the description, which may itself ask for the key.
    description = Description(web, LIMITS, sites_with(_with_key(headers, query, key)[0], query))
    await description.fetch(url)
    sites = sites_with(*_with_key(headers, query, key, _scheme(description)))
    home = sites[0]
    supplied = {("header", name.lower()) for name in home.headers}
    supplied |= {("query", name.lower()) for name in home.query}
    operations = await description.operations(Rules(supplied=frozenset(supplied), wanted=options.wants))
    for skipped, reason in description.skipped.items():
        logger.warning("The plugin {} leaves out {}: {}", source.name, skipped, reason)

    if server is not None:
        operations = [replace(operation, server=server) for operation in operations]
    for operation in operations:
        if operation.server.scheme not in ("http", "https") or not operation.server.host:
            raise source.error(f"its server is no http URL. Give --tool-option {source.name}.server=URL.")
        if (key or headers or query) and origin_of(operation.server) != origin_of(home.url):
            raise source.error(
                f"its description names another server, {printable(operation.server)}. To send credentials "
                f"there, give that URL as --tool-option {source.name}.server=URL."
            )
    return Plugin(source, options.apply(description.tools(operations, sites, _secrets(key, home))))


def _scheme(description: Description) -> SchemaNode:
    """The security scheme that the API asks for, or else the first that it has."""
    document = description.document
    schemes = document["components"]["securitySchemes"]
    asked = [name for choice in document["security"].items for name in choice.keys]
    default = SchemaNode({"scheme": description.manifest["auth"]["authorization_type"].text}, document.base)
    return next((schemes[name] for name in [*asked, *schemes.keys] if schemes[name].keys), default)


def _with_key(
    headers: dict[str, str], query: dict[str, str], key: str, scheme: SchemaNode | None = None
) -> tuple[dict[str, str], dict[str, str]]:
    """The headers and the query, with the key where the security scheme wants it."""
    if not key:
        return headers, query
    match scheme.value if scheme else None:
        case {"type": "apiKey", "in": "query", "name": str(name)}:
            return headers, query | {name: key}
        case {"type": "apiKey", "in": "header", "name": str(name)}:
            return headers | {name: key}, query
        case {"type": "apiKey", "in": "cookie", "name": str(name)}:
            return headers | {"Cookie": f"{name}={key}"}, query
        case {"scheme": str(kind)} if kind.lower() == "basic":
            login = b64encode(key.encode()).decode() if ":" in key else key
            return headers | {"Authorization": f"Basic {login}"}, query
    return headers | {"Authorization": f"Bearer {key}"}, query


def _secrets(key: str, site: Site) -> tuple[str, ...]:
    """The credentials in each spelling that a server might quote, the longest first."""
    parts = {key, key.partition(":")[2]}
    for name, value in (*site.headers.items(), *site.query.items()):
        if _HOLDS_A_SECRET.search(name):
            parts |= {value, *re.split(r"^\w+ |; *", value)}  # without its scheme, and each cookie
    spellings = {text for part in parts for text in _spellings(part) if len(text) >= _MIN_SECRET_CHARS}
    return tuple(sorted(spellings, key=len, reverse=True))


def _spellings(secret: str) -> tuple[str, ...]:
    as_sent = URL().with_query({"": secret}).raw_query_string.removeprefix("=")
    as_json = json.dumps(secret)[1:-1]
    return secret, as_sent, quote(secret, safe=""), as_json, as_json.replace("/", r"\/")
