"""An OpenAPI plugin that the operator named, and holds the credentials for."""

from dataclasses import replace
from pathlib import Path

from yarl import URL

from worker.errors import ToolError
from worker.net.endpoint import header_value, parse_url, printable
from worker.net.policy import origin_of
from worker.net.web import AddressRefused, Web
from worker.plugins.openapi.api import Description, LoadLimits
from worker.plugins.openapi.credentials import Credentials
from worker.plugins.openapi.operations import Operation, Rules, server_of
from worker.plugins.remote import RemoteOptions
from worker.plugins.sources import MAX_FILE_BYTES, Plugin, Source

LIMITS = LoadLimits(seconds=60, bytes=MAX_FILE_BYTES, documents=8192, effort=20_000_000, operations=2048)


async def load_api(source: Source, web: Web) -> Plugin:
    """Load an API's tools.

    Credentials go to one origin: the option `server`'s, or else the URL's, or else the one that a file names.
    """
    try:
        return await _load(source, web)
    except AddressRefused:
        raise source.error("it points to a private address. Allow it with --allow-plugin-network.") from None
    except ToolError as error:
        raise source.error(str(error)[0].lower() + str(error)[1:]) from None


async def _load(source: Source, web: Web) -> Plugin:
    options = RemoteOptions(source, "server", "key", "header.NAME", "query.NAME")
    name = f"plugin {source.name}"
    url, server = URL(source.target) if source.is_url else None, None
    if "server" in source.options:
        server = parse_url(source.options["server"], name=f"server of the {name}", schemes=("http", "https"))
    # The URL may hold a login, which then goes to a server of the same origin too.
    is_at_url = url is not None and (server is None or origin_of(server) == origin_of(url))
    credentials = Credentials(
        name=name,
        home=(url if is_at_url else server) or URL(),
        document_url=url,
        key=header_value(source.options.get("key", ""), name=name),
        headers=options.family("header"),
        query=options.family("query"),
    )

    if url is not None:
        # Where the key belongs is written in the description, which may itself ask for the key.
        description = Description(web, LIMITS, credentials.without_users().sites())
        await description.fetch(url)
    else:
        description = Description(web, LIMITS)
        await description.open(Path(source.target), source.imported)
        if server is None:
            credentials = replace(credentials, home=_server_in_file(source, description))
    if credentials.key:
        credentials = replace(credentials, scheme=await _scheme(description))

    home = credentials.sites()[0]
    supplied = {("header", name.lower()) for name in home.headers}
    supplied |= {("query", name.lower()) for name in home.query}
    operations = await description.operations(Rules(supplied=frozenset(supplied), wanted=options.wants))
    for skipped, reason in description.skipped.items():
        options.leave_out(skipped, reason)
    if server is not None:
        operations = [replace(operation, server=server) for operation in operations]
    operations = _reachable(source, options, operations, credentials)
    for operation in (operation for operation in operations if operation.dropped):
        keywords = " and ".join(sorted(operation.dropped))
        source.warn(
            f"ignores a {keywords} of {operation.definition.name} that JSON Schema does not allow. Correct it"
        )
    return Plugin(source, options.apply(description.tools(operations, credentials)))


def _server_in_file(source: Source, description: Description) -> URL:
    """The server that the operator's file names, which is as trusted as one in an option."""
    document = description.document
    if document.base.scheme != "file":  # A manifest led elsewhere, so only that URL is the operator's word.
        return document.base.origin()
    server = server_of(document)
    if not _is_http(server) or document["servers"].base.scheme != "file":
        raise source.error(f"its file names no http server. {_give_server(source)}.")
    return server


def _reachable(
    source: Source, options: RemoteOptions, operations: list[Operation], credentials: Credentials
) -> list[Operation]:
    """The operations whose server can be called. Raises `ConfigError` if that rules all of them out."""
    problems = {}
    for operation in operations:
        server, name = operation.server, operation.definition.name
        if not _is_http(server):
            problems[name] = f"its server is no http URL. {_give_server(source)}"
        elif not credentials.is_empty and origin_of(server) != origin_of(credentials.home):
            problems[name] = (
                f"its description names another server, {printable(server)}. To send credentials "
                f"there, give that URL as --tool-option {source.name}.server=URL"
            )
    if problems and len(problems) == len(operations):
        raise source.error(f"{next(iter(problems.values()))}.")
    for name, problem in problems.items():
        options.leave_out(name, f"{problem}, in a second plugin whose option only has such operations")
    return [operation for operation in operations if operation.definition.name not in problems]


def _is_http(server: URL) -> bool:
    return server.scheme in ("http", "https") and bool(server.host)


def _give_server(source: Source) -> str:
    return f"Give --tool-option {source.name}.server=URL"


async def _scheme(description: Description) -> object:
    """The security scheme that the API asks for, or else the first that it has."""
    document = description.document
    components = await description.follow(document["components"])
    schemes = components["securitySchemes"]
    schemes = await description.follow(schemes if schemes.keys else document["securityDefinitions"])
    asked = [name for choice in document["security"].items for name in choice.keys]
    for name in (*asked, *schemes.keys):
        if schemes[name].keys:
            return (await description.follow(schemes[name])).value
    return {"scheme": description.manifest["auth"]["authorization_type"].text}
