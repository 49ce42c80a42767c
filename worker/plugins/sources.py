"""What the operator names with `--tools`, and what comes of loading it."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any, Literal, Self

from loguru import logger

from worker.errors import ConfigError
from worker.net.endpoint import parse_url
from worker.plugins.base import Tool
from worker.plugins.decorators import as_tool_name, unused_name

MAX_FILE_BYTES = 32 * 2**20

_NAMED = re.compile(r"([A-Za-z0-9_-]+)=(.+)", re.DOTALL)
_WEB = re.compile("https?://", re.IGNORECASE)
_DOCUMENT = re.compile(r".*\.(jsonc?|ya?ml)", re.IGNORECASE)
_SECTIONS = ("mcpServers", "servers", "context_servers")
_OPTIONS_OF_A_GROUP = ("approval", "prefix", "timeout", "trust_hints")


class UnusablePlugin(ConfigError):
    """A plugin that fails by a fault of its own or of its server, and not of the options given to it."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where a plugin comes from, and its options."""

    name: str
    """Stands for the plugin in options and messages, since its target may hold a secret."""
    kind: Literal["python", "openapi", "mcp", "file"]
    """A `file` is one of the other two remote kinds, which `expand` finds out by reading it."""
    target: str = field(repr=False)
    options: Mapping[str, str] = field(default_factory=dict, repr=False)
    imported: object = field(default=None, repr=False)
    """What the target holds, if that is at hand: a module, class or function, or a part of a file."""
    group: str | None = None
    """For one server of an `mcpServers` file, the name that stands for all of them."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read one value of `--tools`, which is `[NAME=]TARGET`."""
        named = _NAMED.fullmatch(text.strip())
        name, target = named.groups() if named else (None, text.strip())
        is_mcp = target.startswith("mcp:")
        target = target.removeprefix("mcp:").strip()
        if not target:
            raise ConfigError("--tools: give a module, a file, a URL, or mcp:COMMAND.")
        if "://" in target.split()[0]:
            url = parse_url(target, name="plugin", schemes=("http", "https"))
            is_mcp |= url.path.rstrip("/").endswith(("/mcp", "/sse"))
            name = name or as_tool_name(url.host or "")
            return cls(name=name, kind="mcp" if is_mcp else "openapi", target=target)
        if _is_document(target) and (not is_mcp or Path(target).expanduser().is_file()):
            return cls(name=name or _as_plugin_name(PurePath(target).stem), kind="file", target=target)
        if is_mcp:
            return cls(name=name or "mcp", kind="mcp", target=target)
        place, _ = split_attribute(target)
        last_part = PurePath(place).stem if place.endswith(".py") else place.rpartition(".")[2]
        return cls(name=name or re.sub(r"[^\w-]", "_", last_part), kind="python", target=target)

    @property
    def is_url(self) -> bool:
        return bool(_WEB.match(self.target))

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"The plugin {self.name}: {problem}")

    def unusable(self, problem: str) -> UnusablePlugin:
        return UnusablePlugin(str(self.error(problem)))

    def warn(self, text: str) -> None:
        """Log a sentence about the plugin, given from its verb on."""
        logger.warning("The plugin {} {}", self.name, text)

    def expand(self) -> list[Self]:
        """The plugins that this source stands for: itself, a file's API, or each MCP server in a file."""
        if self.kind != "file":
            return [self]
        from worker.plugins import documents

        path = Path(self.target).expanduser().absolute()
        try:
            document, _ = documents.read(path, MAX_FILE_BYTES)
        except documents.Unreadable as error:
            raise self.error(f"{path} {error.reason}.") from None
        if "paths" in document or "api" in document:
            return [replace(self, kind="openapi", target=str(path.resolve()), imported=document)]
        if not (entries := _entries_in(document)):
            raise self.error(
                f"{path} has neither servers under mcpServers nor the paths of an OpenAPI document."
            )
        servers: dict[str, Self] = {}
        for title, entry in entries.items():
            name = unused_name(_as_plugin_name(title), servers.__contains__)
            servers[name] = replace(
                self, name=name, kind="mcp", target=str(path), imported=entry, group=self.name
            )
        return list(servers.values())

    def check_options(self, known: Collection[str], families: tuple[str, ...] = ()) -> None:
        """Raise `ConfigError` for an option that is not `known`, and starts like none of `families`."""
        for option in self.options:
            if option not in known and not option.startswith(families):
                choice = f"It has {', '.join(sorted(known))}." if known else "It has none."
                raise self.error(f"{option} is not one of its options. {choice}")


@dataclass(frozen=True)
class Plugin:
    """The tools and hooks that a source gave."""

    source: Source
    tools: Sequence[Tool]
    hooks: Sequence[tuple[str, object]] = ()
    """Each hook, after the name of its stage."""
    instructions: str = ""
    """What the model is told once about all of the tools."""


def _is_document(target: str) -> bool:
    """Whether a target is a JSON or YAML file, and not a module with a name such as `shop.json`."""
    if not _DOCUMENT.fullmatch(target):
        return False
    if not Path(target).exists() and all(part.isidentifier() for part in target.split(".")):
        with suppress(ImportError):
            return find_spec(target) is None
    return True


def _entries_in(document: dict[str, Any]) -> dict[str, Any]:
    """Each server's entry, by its name. An editor's settings may have them one level down, under `mcp`."""
    levels = [level for level in (document, document.get("mcp")) if isinstance(level, dict)]
    sections = [level.get(name) for level in levels for name in _SECTIONS]
    # An entry that is null was left by a client that removed a server.
    found = [section for section in sections if isinstance(section, dict)] or map(_bare_entries, levels)
    return {name: entry for section in found for name, entry in section.items() if entry is not None}


def _bare_entries(document: dict[str, Any]) -> dict[str, Any]:
    """The entries that have no section around them."""
    return {
        name: entry
        for name, entry in document.items()
        if isinstance(entry, dict) and entry.keys() & {"command", "url"}
    }


def _as_plugin_name(text: str) -> str:
    return re.sub(r"[^\w-]+", "_", text).strip("_") or "plugin"


def split_attribute(target: str) -> tuple[str, str | None]:
    """Split `module:attribute`. A Windows drive's colon is left alone."""
    place, _, attribute = target.rpartition(":")
    return (place, attribute) if place and attribute.isidentifier() else (target, None)


def read_sources(targets: Iterable[str], options: Mapping[str, str]) -> list[Source]:
    """Pair each value of `--tools` with its `options`, which are named `PLUGIN.OPTION`."""
    return with_options(map(Source.parse, dict.fromkeys(targets)), options)


def with_options(given: Iterable[Source], options: Mapping[str, str]) -> list[Source]:
    """The plugins that some sources stand for, each with its own options. Raises `ConfigError`."""
    sources = [each for source in given for each in source.expand()]
    names = [source.name for source in sources]
    groups = {source.group for source in sources if source.group and source.group not in names}
    own: dict[str, dict[str, str]] = {name: {} for name in (*names, *groups)}
    for key, value in options.items():
        name, _, option = key.partition(".")
        if name not in own or not option:
            loaded = f"The plugins are {', '.join(dict.fromkeys(names))}." if own else "No plugin is loaded."
            problem = f"no plugin is called {name}" if option else "write PLUGIN.OPTION=VALUE"
            raise ConfigError(f"--tool-option {key}: {problem}. {loaded}")
        if names.count(name) > 1:
            raise ConfigError(f"Several plugins are called {name}. Tell them apart with --tools NAME=SOURCE.")
        members = [source.name for source in sources if source.group == name] if name in groups else []
        if len(members) > 1 and option not in _OPTIONS_OF_A_GROUP:
            raise ConfigError(
                f"--tool-option {key}: give it to one of the file's servers: {', '.join(members)}."
            )
        own[name][option] = value
    inherited = {group: own[group] for group in groups}
    return [
        replace(source, options=inherited.get(source.group or "", {}) | own[source.name])
        for source in sources
    ]
