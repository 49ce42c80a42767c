"""Which URLs end users may name, and which addresses may be reached on their behalf. No I/O."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from yarl import URL

from worker.errors import ConfigError
from worker.net.endpoint import parse_url

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# What `is_global` lets through, in some or all versions of Python.
_NOT_PUBLIC = [
    ip_network("192.0.0.0/24"),  # protocol assignments, one cloud's metadata service among them
    ip_network("168.63.129.16/32"),  # Azure's host agent
    ip_network("192.88.99.0/24"),  # 6to4 relays
    ip_network("2002::/16"),  # 6to4, which can wrap any IPv4 address
    ip_network("2001::/23"),  # Teredo, likewise
]


class Policy:
    """The operator's limits on plugins, or on image URLs. Raises `ConfigError` for one that cannot be read.

    `urls` are the prefixes that end users may name, or `*`. `networks` are the private ones that are allowed.
    `subject` is the word in the names of their flags.
    """

    def __init__(
        self, urls: Iterable[str] = (), networks: Iterable[str] = (), *, subject: str = "plugin"
    ) -> None:
        urls = list(urls)
        self.allows_some_url = bool(urls)
        self._allows_every_url = "*" in urls
        self._prefixes = [
            parse_url(url, name=f"flag --allow-{subject}-url", schemes=("http", "https"))
            for url in urls
            if url != "*"
        ]
        try:
            self._networks = [ip_network(network.strip(), strict=False) for network in networks]
        except ValueError:
            advice = "give an address, or a network like 10.1.0.0/16."
            raise ConfigError(f"--allow-{subject}-network: {advice}") from None

    def allows_url(self, url: URL) -> bool:
        return self._allows_every_url or any(_is_under(url, prefix) for prefix in self._prefixes)

    def allows_address(self, text: str) -> bool:
        try:
            address = ip_address(text.partition("%")[0])
        except ValueError:
            return False
        if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
            address = IPv4Address(address.packed[-4:])
        return _is_public(address) or any(address in network for network in self._networks)


def origin_of(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.raw_host, url.port


def leaves_its_place(path: str) -> bool:
    """Whether a server that decodes a path before it resolves dots could step out of it."""
    return any(segment.partition(";")[0] in (".", "..") for segment in re.split(r"[/\\]", path))


def _is_under(url: URL, prefix: URL) -> bool:
    return (
        origin_of(url) == origin_of(prefix)
        and f"{url.raw_path}/".startswith(prefix.raw_path.rstrip("/") + "/")
        and not leaves_its_place(url.path)
    )


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address) and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not address.is_multicast and not any(address in net for net in _NOT_PUBLIC)
