"""How to reach one MCP server, from `--tools` or an entry of a file, and from its options."""

import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from pydantic import ValidationError
from yarl import URL

from worker.errors import ConfigError, describe_validation
from worker.net.endpoint import Endpoint
from worker.plugins.mcp.entries import Entry, Variables
from worker.plugins.remote import RemoteOptions, fill_secrets, has_secrets
from worker.plugins.sources import Source

_STDIO_OPTIONS = ("env.NAME", "cwd", "trust_hints")
_HTTP_OPTIONS = ("key", "header.NAME", "trust_hints")


@dataclass(frozen=True, kw_only=True, repr=False)
class Server:
    """An MCP server: a command to start, or else a URL."""

    name: str
    command: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    url: str = ""
    prefers_sse: bool = False
    """Whether to try the older transport first."""
    headers: Mapping[str, str] = field(default_factory=dict)
    user_headers: Mapping[str, str] = field(default_factory=dict)
    """The headers whose values name a request's secrets."""
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def offers(self, tool: str) -> bool:
        """Whether the file's lists of tools, which may hold patterns, let this one through."""
        is_included = any(fnmatchcase(tool, pattern) for pattern in self.include or ["*"])
        return is_included and not any(fnmatchcase(tool, pattern) for pattern in self.exclude)

    def for_user(self, secrets: Mapping[str, str]) -> Self:
        """The server with one user's headers, which replace any of the same names. Raises `ToolError`."""
        own = {name.lower(): fill_secrets(value, secrets) for name, value in self.user_headers.items()}
        return replace(self, headers={name.lower(): value for name, value in self.headers.items()} | own)


def read_server(source: Source) -> tuple[Server | None, RemoteOptions]:
    """A source's server, or `None` if its file disables it, and its options. Raises `ConfigError`."""
    if source.group is not None:
        return _from_entry(source)
    options = RemoteOptions(source, *(_HTTP_OPTIONS if source.is_url else _STDIO_OPTIONS))
    if source.is_url:
        return _at_url(source, source.target, options.family("header")), options
    try:
        command = _split(source.target)
    except ValueError as error:
        raise source.error(f"{error}.") from None
    return _started_by(source, command, options.family("env"), source.options.get("cwd")), options


def _from_entry(source: Source) -> tuple[Server | None, RemoteOptions]:
    try:
        entry = Entry.model_validate(source.imported)
    except ValidationError as error:
        raise source.unusable(
            f"correct its entry in {source.target}: {describe_validation(error)}."
        ) from None
    options = RemoteOptions(source, *(_STDIO_OPTIONS if entry.command else _HTTP_OPTIONS))
    if entry.disabled or not entry.enabled:
        return None, options
    if not (entry.command or entry.url):
        raise source.unusable(f"give its entry in {source.target} a command or a url.")
    if entry.ignored:
        source.warn(
            f"ignores {', '.join(entry.ignored)} in its entry. A worker has the options approval, "
            f"timeout and key for such things, as in --tool-option {source.name}.approval=true"
        )
    variables = Variables(Path(source.target))
    try:
        build = _stdio_entry if entry.command else _http_entry
        server = build(source, entry, variables, options)
    except ValueError as error:
        raise source.unusable(f"{error}.") from None
    except ConfigError as error:
        raise source.unusable(str(error).removeprefix(str(source.error("")))) from None
    return replace(server, include=entry.include, exclude=entry.exclude), options


def _stdio_entry(source: Source, entry: Entry, variables: Variables, options: RemoteOptions) -> Server:
    words = [entry.command] if isinstance(entry.command, str) else entry.command
    command = [variables.replace(word) for word in (*words, *entry.args)]
    is_program = shutil.which(command[0]) or variables.path(words[0]).exists()
    if not is_program:  # Some clients take a whole command line there.
        command[:1] = _split(command[0])
    if not command:
        raise ValueError("its command is empty")
    if command[0].startswith("~"):
        command[0] = str(Path(command[0]).expanduser())
    env = variables.read_env_file(entry.env_file) if entry.env_file else {}
    env |= variables.replace_all(entry.env, options.family("env"))
    return _started_by(source, command, env, source.options.get("cwd") or str(variables.path(entry.cwd)))


def _http_entry(source: Source, entry: Entry, variables: Variables, options: RemoteOptions) -> Server:
    headers = entry.headers
    if "key" in source.options:
        headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
    headers = variables.replace_all(headers, options.family("header"))
    server = _at_url(source, variables.replace(entry.url).strip(), headers)
    return replace(server, prefers_sse=entry.transport.lower() == "sse") if entry.transport else server


def _started_by(source: Source, command: list[str], env: dict[str, str], cwd: str | None) -> Server:
    if any(map(has_secrets, (*command, *env.values()))):
        raise source.error("all users share a stdio server, so it cannot take a request's secrets. Use HTTP.")
    return Server(name=source.name, command=command, env=env, cwd=cwd)


def _at_url(source: Source, url: str, headers: dict[str, str]) -> Server:
    if has_secrets(url):
        raise source.error("its URL cannot hold a request's secret. Put that in a header.")
    name, key = f"plugin {source.name}", source.options.get("key", "")
    user_headers = {header: value for header, value in headers.items() if has_secrets(value)}
    shared = {header: value for header, value in headers.items() if header not in user_headers}
    if has_secrets(key):
        key, user_headers = "", user_headers | {"Authorization": f"Bearer {key}"}
    shared = Endpoint(url, name=name, key=key, headers=shared).headers
    bare_url = URL(url).with_user(None)
    return Server(
        name=source.name,
        url=str(bare_url),
        prefers_sse=bare_url.path.rstrip("/").endswith("/sse"),
        headers=shared,
        user_headers=Endpoint(str(bare_url), name=name, headers=user_headers).headers,
    )


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command, posix=sys.platform != "win32")
    except ValueError:
        raise ValueError("its command has a quote that is not closed") from None
