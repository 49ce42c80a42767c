"""What the operator names with `--tools`, and what comes of loading it."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Literal, Self

from worker.errors import ConfigError
from worker.net.endpoint import parse_url
from worker.plugins.base import Tool
from worker.plugins.decorators import as_tool_name

_NAMED = re.compile(r"([A-Za-z0-9_-]+)=(.+)", re.DOTALL)
_WEB = re.compile("https?://", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where a plugin comes from, and its options."""

    name: str
    """Stands for the plugin in options and messages, since its target may hold a secret."""
    kind: Literal["python", "openapi", "mcp"]
    target: str = field(repr=False)
    options: Mapping[str, str] = field(default_factory=dict, repr=False)
    imported: object = None
    """A Python plugin's module, class or function, where the caller has it already."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read one value of `--tools`, which is `[NAME=]TARGET`."""
        named = _NAMED.fullmatch(text.strip())
        name, target = named.groups() if named else (None, text.strip())
        is_mcp = target.startswith("mcp:")
        target = target.removeprefix("mcp:").strip()
        if not target:
            raise ConfigError("--tools: give a module, a Python file, a URL, or mcp:COMMAND.")
        if "://" in target.split()[0]:
            url = parse_url(target, name="plugin", schemes=("http", "https"))
            is_mcp |= url.path.rstrip("/").endswith("/mcp")
            name = name or as_tool_name(url.host or "")
            return cls(name=name, kind="mcp" if is_mcp else "openapi", target=target)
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


def split_attribute(target: str) -> tuple[str, str | None]:
    """Split `module:attribute`. A Windows drive's colon is left alone."""
    place, _, attribute = target.rpartition(":")
    return (place, attribute) if place and attribute.isidentifier() else (target, None)


def read_sources(targets: Iterable[str], options: Mapping[str, str]) -> list[Source]:
    """Pair each value of `--tools` with its `options`, which are named `PLUGIN.OPTION`."""
    sources = [Source.parse(target) for target in dict.fromkeys(targets)]
    names = [source.name for source in sources]
    own: dict[str, dict[str, str]] = {name: {} for name in names}
    for key, value in options.items():
        name, _, option = key.partition(".")
        if name not in own or not option:
            loaded = f"The plugins are {', '.join(own)}." if own else "No plugin is loaded."
            problem = f"no plugin is called {name}" if option else "write PLUGIN.OPTION=VALUE"
            raise ConfigError(f"--tool-option {key}: {problem}. {loaded}")
        if names.count(name) > 1:
            raise ConfigError(f"Several plugins are called {name}. Tell them apart with --tools NAME=SOURCE.")
        own[name][option] = value
    return [replace(source, options=own[source.name]) for source in sources]
