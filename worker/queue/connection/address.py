"""Redis URLs: one server, Sentinel or Cluster, each with or without TLS."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self, cast
from urllib.parse import unquote, urlsplit, urlunsplit

from redis.asyncio import ConnectionPool
from redis.asyncio.connection import SSLConnection, parse_url
from redis.exceptions import RedisError

from worker.errors import ConfigError
from worker.queue.connection.tls import DiscoveredTlsConnection

HostPort = tuple[str, int]
Mode = Literal["", "sentinel", "cluster"]

_FORMS = (
    "redis://HOST[:PORT][/DB], redis+sentinel://HOST,HOST/MASTER[/DB], redis+cluster://HOST,HOST "
    "(rediss for TLS) or unix:///PATH"
)


@dataclass(frozen=True)
class RedisAddress:
    """Where a Redis deployment is, and how to log in to it."""

    mode: Mode
    seeds: tuple[HostPort, ...]
    """Whom to ask first. A Unix socket is its path with port 0."""
    master_name: str
    options: dict[str, Any] = field(repr=False)
    """For redis-py's connection pool."""
    sentinel_options: dict[str, Any] = field(repr=False)
    takes_script_flags: bool
    """False with `?script_flags=no`, for fakeredis, which cannot parse a script's line of flags."""

    @classmethod
    def parse(cls, url: str, password: str | None = None) -> Self:
        try:
            return cls._parse(url.strip(), password)
        except (ValueError, TypeError, RedisError):
            # The cause may quote the URL, and with it a password.
            raise ConfigError(f"The Redis URL is not valid. Use {_FORMS}.") from None

    @classmethod
    def _parse(cls, url: str, password: str | None) -> Self:
        scheme, _, rest = url.partition("://")
        scheme, _, mode = scheme.lower().replace("valkey", "redis").partition("+")
        if mode not in ("", "sentinel", "cluster"):
            raise ValueError(mode)
        # urlsplit cannot take a list of hosts, so they are read apart from the rest.
        authority = rest.split("/")[0].split("?")[0]
        credentials, at, hosts = authority.rpartition("@")
        parts = urlsplit(f"{scheme}://{credentials}{at}{rest[len(authority) :]}")

        path, master_name = parts.path, ""
        if mode == "sentinel":
            master_name, _, database = path.strip("/").partition("/")
            path = f"/{database}"
            if not master_name:
                raise ValueError("no master name")
        if scheme == "unix":
            seeds = [(unquote(path), 0)]
        else:
            int(path.strip("/") or 0)  # redis-py would take a misspelt database for 0
            seeds = [_endpoint(host, 26379 if mode == "sentinel" else 6379) for host in hosts.split(",")]

        options: dict[str, Any] = dict(
            parse_url(urlunsplit((scheme, f"{credentials}{at}host", path, parts.query, "")))
        )
        options.pop("host", None)
        flags = options.pop("script_flags", None) != "no"
        sentinel_login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        if password:
            options["password"] = password
        ConnectionPool(**options).make_connection()  # refuses unknown options, without connecting
        sentinel_options = options | sentinel_login | {"db": 0}
        return cls(cast(Mode, mode), tuple(seeds), unquote(master_name), options, sentinel_options, flags)

    def options_for(self, endpoint: HostPort) -> dict[str, Any]:
        """The pool's options for a server, which a Sentinel or the cluster may have named."""
        if endpoint in self.seeds or self.options.get("connection_class") is not SSLConnection:
            return self.options
        return self.options | {"connection_class": DiscoveredTlsConnection, "seed_name": self.seeds[0][0]}

    def __str__(self) -> str:
        return ",".join(f"{host}:{port}" if port else host for host, port in self.seeds)


def _endpoint(text: str, default_port: int) -> HostPort:
    parts = urlsplit(f"//{text}")
    return parts.hostname or "localhost", parts.port or default_port
